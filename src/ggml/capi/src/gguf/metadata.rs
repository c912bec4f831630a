//! Keys and values. Asking for a key that is not there, or for the wrong type, aborts.

use ggml_core::gguf::File;
use ggml_gguf::{Array, Element, Strings, Value};

use super::or_abort;
use crate::prelude::*;

fn entry(file: &File, id: i64) -> (&ggml_gguf::Text, &Value) {
    file.header.entry(id as usize).unwrap_or_else(|| abort!("the file has no key number {id}"))
}

/// What `read` finds in a value. It aborts, naming what was `wanted`, if that is nothing.
fn get<'a, T>(file: &'a File, id: i64, wanted: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> T {
    let (key, value) = entry(file, id);
    read(value).unwrap_or_else(|| abort!("'{key}' is {value} of type {:?}, which is not {wanted}", value.ty()))
}

/// An array of one element counts as that element.
fn number<T: Element>(file: &File, id: i64) -> T {
    get(file, id, std::any::type_name::<T>(), |value| T::elements(value).filter(|all| all.len() == 1).map(|all| all[0]))
}

fn len(value: &Value) -> usize {
    value.as_array().map_or(1, Array::len)
}

fn string(value: &Value, index: usize) -> Option<*const c_char> {
    let scalar = || if index == 0 { value.as_text().map(ggml_gguf::Text::as_c_str) } else { None };
    value.as_strings().and_then(|strings| strings.get_c_str(index)).or_else(scalar).map(|text| text.as_ptr())
}

fn set(file: &mut File, key: Text, value: impl Into<Value>) {
    or_abort(file.header.set(ggml_gguf::Text::new(key.bytes()), value));
}

/// The short name of a type, such as `u32`, or NULL.
#[export]
pub extern "C" fn gguf_type_name(r#type: CEnum<gguf_type>) -> *const c_char {
    r#type.get().map_or(ptr::null(), |ty| ggml_gguf::type_name(ty).as_ptr())
}

/// How many keys there are.
#[export]
pub extern "C" fn gguf_get_n_kv(ctx: Arg<&File>) -> i64 {
    ctx.header.entries().len() as i64
}

/// The number of a key, or -1.
#[export]
pub extern "C" fn gguf_find_key(ctx: Arg<&File>, key: Arg<Text>) -> i64 {
    ctx.header.key_index(key.bytes()).map_or(-1, |index| index as i64)
}

/// A key. Here and below, a number that no key has, or a value of another type, aborts.
#[export]
pub extern "C" fn gguf_get_key(ctx: Arg<&File>, key_id: i64) -> *const c_char {
    entry(&ctx, key_id).0.as_c_str().as_ptr()
}

/// The type of a key's value.
#[export]
pub extern "C" fn gguf_get_kv_type(ctx: Arg<&File>, key_id: i64) -> CEnum<gguf_type> {
    entry(&ctx, key_id).1.ty().into()
}

/// The type of an array's elements.
#[export]
pub extern "C" fn gguf_get_arr_type(ctx: Arg<&File>, key_id: i64) -> CEnum<gguf_type> {
    get(&ctx, key_id, "an array", Value::as_array).element_type().into()
}

/// A value of type `UINT8`.
#[export]
pub extern "C" fn gguf_get_val_u8(ctx: Arg<&File>, key_id: i64) -> u8 {
    number(&ctx, key_id)
}

/// A value of type `INT8`.
#[export]
pub extern "C" fn gguf_get_val_i8(ctx: Arg<&File>, key_id: i64) -> i8 {
    number(&ctx, key_id)
}

/// A value of type `UINT16`.
#[export]
pub extern "C" fn gguf_get_val_u16(ctx: Arg<&File>, key_id: i64) -> u16 {
    number(&ctx, key_id)
}

/// A value of type `INT16`.
#[export]
pub extern "C" fn gguf_get_val_i16(ctx: Arg<&File>, key_id: i64) -> i16 {
    number(&ctx, key_id)
}

/// A value of type `UINT32`.
#[export]
pub extern "C" fn gguf_get_val_u32(ctx: Arg<&File>, key_id: i64) -> u32 {
    number(&ctx, key_id)
}

/// A value of type `INT32`.
#[export]
pub extern "C" fn gguf_get_val_i32(ctx: Arg<&File>, key_id: i64) -> i32 {
    number(&ctx, key_id)
}

/// A value of type `UINT64`.
#[export]
pub extern "C" fn gguf_get_val_u64(ctx: Arg<&File>, key_id: i64) -> u64 {
    number(&ctx, key_id)
}

/// A value of type `INT64`.
#[export]
pub extern "C" fn gguf_get_val_i64(ctx: Arg<&File>, key_id: i64) -> i64 {
    number(&ctx, key_id)
}

/// A value of type `FLOAT32`.
#[export]
pub extern "C" fn gguf_get_val_f32(ctx: Arg<&File>, key_id: i64) -> f32 {
    number(&ctx, key_id)
}

/// A value of type `FLOAT64`.
#[export]
pub extern "C" fn gguf_get_val_f64(ctx: Arg<&File>, key_id: i64) -> f64 {
    number(&ctx, key_id)
}

/// A value of type `BOOL`.
#[export]
pub extern "C" fn gguf_get_val_bool(ctx: Arg<&File>, key_id: i64) -> bool {
    number(&ctx, key_id)
}

/// A value of type `STRING`, which lasts until its key is changed.
#[export]
pub extern "C" fn gguf_get_val_str(ctx: Arg<&File>, key_id: i64) -> *const c_char {
    get(&ctx, key_id, "a string", |value| if len(value) == 1 { string(value, 0) } else { None })
}

/// The address of a number.
#[export]
pub extern "C" fn gguf_get_val_data(ctx: Arg<&File>, key_id: i64) -> *const c_void {
    get(&ctx, key_id, "a number", |value| if len(value) == 1 { value.as_ptr() } else { None })
}

/// How many elements an array has.
#[export]
pub extern "C" fn gguf_get_arr_n(ctx: Arg<&File>, key_id: i64) -> usize {
    len(entry(&ctx, key_id).1)
}

/// The elements of an array of numbers. A boolean is one byte.
#[export]
pub extern "C" fn gguf_get_arr_data(ctx: Arg<&File>, key_id: i64) -> *const c_void {
    get(&ctx, key_id, "an array of numbers", Value::as_ptr)
}

/// One element of an array of strings.
#[export]
pub extern "C" fn gguf_get_arr_str(ctx: Arg<&File>, key_id: i64, i: usize) -> *const c_char {
    get(&ctx, key_id, "an array of that many strings", |value| string(value, i))
}

/// Removes a key, and returns the number that it had, or -1.
#[export]
pub extern "C" fn gguf_remove_key(mut ctx: Arg<&mut File>, key: Arg<Text>) -> i64 {
    ctx.header.remove(ggml_gguf::Text::new(key.bytes())).map_or(-1, |(index, _)| index as i64)
}

/// Sets a key to a `UINT8`. A key that is set becomes the last.
#[export]
pub extern "C" fn gguf_set_val_u8(mut ctx: Arg<&mut File>, key: Arg<Text>, val: u8) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `INT8`.
#[export]
pub extern "C" fn gguf_set_val_i8(mut ctx: Arg<&mut File>, key: Arg<Text>, val: i8) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `UINT16`.
#[export]
pub extern "C" fn gguf_set_val_u16(mut ctx: Arg<&mut File>, key: Arg<Text>, val: u16) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `INT16`.
#[export]
pub extern "C" fn gguf_set_val_i16(mut ctx: Arg<&mut File>, key: Arg<Text>, val: i16) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `UINT32`.
#[export]
pub extern "C" fn gguf_set_val_u32(mut ctx: Arg<&mut File>, key: Arg<Text>, val: u32) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `INT32`.
#[export]
pub extern "C" fn gguf_set_val_i32(mut ctx: Arg<&mut File>, key: Arg<Text>, val: i32) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `UINT64`.
#[export]
pub extern "C" fn gguf_set_val_u64(mut ctx: Arg<&mut File>, key: Arg<Text>, val: u64) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `INT64`.
#[export]
pub extern "C" fn gguf_set_val_i64(mut ctx: Arg<&mut File>, key: Arg<Text>, val: i64) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `FLOAT32`.
#[export]
pub extern "C" fn gguf_set_val_f32(mut ctx: Arg<&mut File>, key: Arg<Text>, val: f32) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `FLOAT64`.
#[export]
pub extern "C" fn gguf_set_val_f64(mut ctx: Arg<&mut File>, key: Arg<Text>, val: f64) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a `BOOL`.
#[export]
pub extern "C" fn gguf_set_val_bool(mut ctx: Arg<&mut File>, key: Arg<Text>, val: bool) {
    set(&mut ctx, *key, val);
}

/// Sets a key to a copy of a string.
#[export]
pub extern "C" fn gguf_set_val_str(mut ctx: Arg<&mut File>, key: Arg<Text>, val: Arg<Text>) {
    set(&mut ctx, *key, Value::String(ggml_gguf::Text::new(val.bytes())));
}

/// Sets a key to a copy of `n` numbers.
#[export]
pub unsafe extern "C" fn gguf_set_arr_data(
    mut ctx: Arg<&mut File>,
    key: Arg<Text>,
    r#type: CEnum<gguf_type>,
    data: *const c_void,
    n: usize,
) {
    let ty = known(r#type);
    let element = ggml_gguf::type_size(ty).unwrap_or_else(|| abort!("{ty:?} is not a type of number"));
    // SAFETY: the caller has that many elements.
    let bytes = unsafe { array(data.cast(), n * element) };
    let numbers = or_abort(Array::from_bytes(ty, bytes).map_err(Into::into)).expect("the type has a size");
    set(&mut ctx, *key, Value::Array(numbers));
}

/// Sets a key to a copy of `n` strings.
#[export]
pub unsafe extern "C" fn gguf_set_arr_str(mut ctx: Arg<&mut File>, key: Arg<Text>, data: *mut *const c_char, n: usize) {
    // SAFETY: the array holds that many strings.
    let strings: Vec<Text> = unsafe { handles(data, n) };
    set(&mut ctx, *key, strings.iter().map(Text::bytes).collect::<Strings>());
}

/// Sets each key that `src` has.
#[export]
pub extern "C" fn gguf_set_kv(mut ctx: Arg<&mut File>, src: Arg<&File>) {
    if !ptr::eq(&**ctx, *src) {
        for (key, value) in src.header.entries() {
            or_abort(ctx.header.set(key, value.clone()));
        }
    }
}
