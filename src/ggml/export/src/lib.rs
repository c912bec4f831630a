//! The attribute on libggml's exported functions.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Exports a function under its own name, with a `ggml_backend::abort::PanicGuard` around its body.
#[proc_macro_attribute]
pub fn export(_arguments: TokenStream, function: TokenStream) -> TokenStream {
    let parse = |code: &str| code.parse::<TokenStream>().expect("it is valid Rust");
    let mut signature: Vec<TokenTree> = function.into_iter().collect();
    let Some(TokenTree::Group(body)) = signature.pop() else { panic!("only a function can be exported") };
    let name = signature.iter().map(TokenTree::to_string).skip_while(|token| token != "fn").nth(1);
    let name = name.expect("only a function can be exported");

    let mut statements = parse(&format!("let _guard = ::ggml_backend::abort::PanicGuard::new({name:?});"));
    statements.extend(body.stream());
    let mut guarded = Group::new(Delimiter::Brace, statements);
    guarded.set_span(body.span());

    let mut exported = parse("#[unsafe(no_mangle)]");
    exported.extend(signature);
    exported.extend([TokenTree::Group(guarded)]);
    exported
}
