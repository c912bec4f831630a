fn main() {
    println!("cargo::rerun-if-changed=src/catch.cpp");
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    // A check for another system has no C++ compiler for it, and links nothing.
    if std::env::var_os("DOCS_RS").is_none() {
        let mut build = cc::Build::new();
        if build.cpp(true).get_compiler().is_like_msvc() {
            // With the usual /EHsc, MSVC assumes that a C function does not throw.
            build.flag("/EHs");
        }
        build.std("c++17").file("src/catch.cpp").compile("ggml_exception");
    }
}
