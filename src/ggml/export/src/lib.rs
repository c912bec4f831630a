//! The attribute on libggml's exported functions.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Exports a function under its own name, with a `ggml_backend::abort::PanicGuard` around its body.
#[proc_macro_attribute]
pub fn export(_arguments: TokenStream, function: TokenStream) -> TokenStream {
    let parse = |code: &str| code.parse::<TokenStream>().expect("it is valid Rust");
    let group = |delimiter, tokens| TokenTree::Group(Group::new(delimiter, tokens));
    let mut signature: Vec<TokenTree> = function.into_iter().collect();
    let Some(TokenTree::Group(body)) = signature.pop() else { panic!("only a function can be exported") };
    let name = signature.iter().map(TokenTree::to_string).skip_while(|token| token != "fn").nth(1);
    let name = name.expect("only a function can be exported");

    let mut statements = parse(&format!("let _guard = ::ggml_backend::abort::PanicGuard::new({name:?});"));
    statements.extend(body.stream());
    // An `extern "C"` function stops a panic itself, so the guard's destructor runs without a `try` block.
    if signature.iter().any(|token| token.to_string() == r#""C-unwind""#) {
        let mut closure = parse("||");
        closure.extend([group(Delimiter::Brace, statements)]);
        statements = parse("::ggml_backend::exception::always_unwinding");
        statements.extend([group(Delimiter::Parenthesis, closure)]);
    }
    let mut guarded = Group::new(Delimiter::Brace, statements);
    guarded.set_span(body.span());

    let mut exported = parse("#[unsafe(no_mangle)]");
    exported.extend(signature);
    exported.extend([TokenTree::Group(guarded)]);
    exported
}
