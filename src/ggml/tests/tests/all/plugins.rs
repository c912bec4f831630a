//! Plug-ins that are compiled for each test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ggml_core::{PluginError, Registry};

use crate::scratch;

const SOURCE: &str = r#"
#include <stddef.h>
static const char * name(void * self) { return NAME; }
static size_t count(void * self) { return 0; }
static struct { int version; void * functions[4]; void * context; } family = { VERSION, { name, count } };
#if VERSION
void * ggml_backend_init(void) { return &family; }
#endif
int ggml_backend_score(void) { return SCORE; }
"#;

/// A version of 0 makes a library that is no plug-in.
fn build(folder: &Path, file: &str, name: &str, version: i32, score: i32) -> PathBuf {
    let source = folder.join("plugin.c");
    let library = folder.join(file);
    fs::write(&source, SOURCE).unwrap();
    let definitions = [format!("-DNAME=\"{name}\""), format!("-DVERSION={version}"), format!("-DSCORE={score}")];
    let status =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).args(definitions).status();
    assert!(status.unwrap().success());
    library
}

fn names(registry: &Registry) -> Vec<String> {
    registry.registrations().iter().map(|family| family.name().to_string_lossy().into_owned()).collect()
}

#[test]
fn a_plugin_is_loaded_or_refused_with_the_cause() {
    let folder = scratch("plugins-one");
    let registry = Registry::default();
    // SAFETY: the libraries come from the source above.
    let load = |path: PathBuf| unsafe { registry.load(&path) };
    assert!(
        matches!(load(folder.join("missing.so")), Err(PluginError::Open(cause)) if cause.to_string().contains("missing.so"))
    );
    assert!(matches!(load(build(&folder, "plain.so", "Plain", 0, 1)), Err(PluginError::NotAPlugin)));
    assert!(matches!(load(build(&folder, "old.so", "Old", 2, 1)), Err(PluginError::Version(2))));
    assert!(matches!(load(build(&folder, "unfit.so", "Unfit", 3, 0)), Err(PluginError::Unsupported)));

    let good = build(&folder, "good.so", "Good", 3, 1);
    let [first, again] = [good.clone(), good].map(|path| load(path).unwrap());
    assert!(first == again && registry.registration_named(b"gOOD") == Some(first));
    assert_eq!(names(&registry), ["Good"]);
    registry.unregister(first);
    assert!(names(&registry).is_empty());
}

#[test]
fn a_folder_gives_the_best_variant_of_each_family_that_is_missing() {
    let folder = scratch("plugins-all");
    let registry = Registry::default();
    for (file, name, score) in [
        ("libggml-cuda.so", "plain", 1),
        ("libggml-cuda-slow.so", "slow", 2),
        ("libggml-cuda-fast.so", "fast", 5),
        ("libggml-vulkan.so", "Vulkan", 1),
        ("libggml-vulkan-unfit.so", "unfit", 0),
        ("libggml-cpu-haswell.so", "another CPU", 9),
        ("libggml-unknown.so", "unknown", 1),
    ] {
        build(&folder, file, name, 3, score);
    }
    registry.register(ggml_cpu::registration());
    // SAFETY: the libraries come from the source above.
    unsafe { registry.load_all(&[folder.join("missing"), folder]) };
    assert_eq!(names(&registry), ["fast", "Vulkan", "CPU"]);
    assert!(registry.best_device() == registry.device_named(c"cpu") && registry.best_device().is_some());
}
