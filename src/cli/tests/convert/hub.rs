//! Fetching a model from a hub, into the cache that huggingface_hub shares.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use crate::mock_hub::{Fault, Files, MockHub, digest};
use crate::support::{Converted, Model, assert_fails, convert_command};

const WEIGHTS: &str = "model.safetensors";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_KEY: &str = "tokenizer.chat_template";

struct Setup {
    files: Files,
    hub: MockHub,
    /// `HF_HOME`, and the working folder.
    home: tempfile::TempDir,
}

impl Setup {
    fn new() -> Self {
        let model = Model::llama();
        let read = |name: &str| (name.to_owned(), fs::read(model.path(name)).unwrap());
        let mut files = Files::from(["config.json", "tokenizer.json", WEIGHTS].map(read));
        files.insert(TEMPLATE.into(), "first".into());
        files.insert("additional_chat_templates/tools.jinja".into(), "for tools".into());
        Self { hub: MockHub::new(&files), files, home: tempfile::tempdir().unwrap() }
    }

    fn command(&self) -> Command {
        let mut command = convert_command();
        command.arg("owner/tiny").env("HF_ENDPOINT", &self.hub.endpoint).env("HF_HOME", self.home.path());
        command.current_dir(self.home.path());
        command
    }

    fn try_convert(&self) -> Result<Converted, String> {
        Converted::by(&mut self.command())
    }

    #[track_caller]
    fn convert(&self) -> Converted {
        self.try_convert().unwrap()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    fn blob(&self, name: &str) -> String {
        format!("blobs/{}", digest(&self.files[name]))
    }

    fn with_template(&self, text: &str) -> Files {
        self.files.clone().into_iter().chain([(TEMPLATE.into(), text.into())]).collect()
    }

    #[track_caller]
    fn assert_weights_are_cached(&self) {
        assert!(fs::read(self.cached(&self.blob(WEIGHTS))).unwrap() == self.files[WEIGHTS]);
    }
}

#[test]
fn files_are_fetched_once_and_laid_out_as_huggingface_hub_does() {
    let setup = Setup::new();
    let converted = setup.convert();
    assert_eq!(converted.path, setup.home.path().join("tiny-F16.gguf"));
    converted.assert_has("tokenizer.chat_template.tools", "for tools");
    assert!(!converted.stderr.contains("absent"), "{}", converted.stderr);
    let commit = fs::read_to_string(setup.cached("refs/main")).unwrap();
    assert_eq!(commit, digest(&setup.files));
    for (name, contents) in &setup.files {
        assert!(fs::read(setup.cached(&format!("snapshots/{commit}/{name}"))).unwrap() == *contents);
    }
    let link = fs::read_link(setup.cached(&format!("snapshots/{commit}/{WEIGHTS}"))).unwrap();
    assert_eq!(link, Path::new("../..").join(setup.blob(WEIGHTS)));

    setup.hub.state().requests.clear();
    assert!(setup.convert().file == converted.file);
    assert_eq!(setup.hub.state().requests.len(), 1);
}

#[test]
fn revisions_share_their_blobs() {
    let setup = Setup::new();
    setup.convert();
    let commit = setup.hub.push("refs/pr/1", &setup.with_template("proposed"));
    for revision in ["refs/pr/1", &commit] {
        let converted = Converted::by(setup.command().args(["--revision", revision])).unwrap();
        converted.assert_has(TEMPLATE_KEY, "proposed");
    }
    setup.convert().assert_has(TEMPLATE_KEY, "first");
    setup.hub.push("main", &setup.with_template("second"));
    setup.convert().assert_has(TEMPLATE_KEY, "second");
    assert_eq!(setup.hub.downloads(WEIGHTS).len(), 1);
    assert_fails(Converted::by(setup.command().args(["--revision", "v9"])), "at 'v9'");
    assert_fails(Converted::by(setup.command().args(["--revision", "../x"])), "is not a branch");
}

#[test]
fn a_bare_404_is_not_believed_against_the_listing() {
    let setup = Setup::new();
    setup.hub.state().faults.push(("HEAD", TEMPLATE, Fault::Status(404)));
    setup.convert().assert_has(TEMPLATE_KEY, "first");
}

#[test]
fn without_a_listing_a_bare_404_is_reported_and_not_remembered() {
    let setup = Setup::new();
    setup.hub.state().has_no_listings = true;
    setup.hub.state().faults.push(("HEAD", TEMPLATE, Fault::Status(404)));
    assert!(setup.convert().stderr.contains(TEMPLATE));
    let marker = |name| setup.cached(&format!(".no_exist/{}/{name}", digest(&setup.files)));
    assert!(marker("modules.json").exists() && !marker(TEMPLATE).exists());

    // Nor is another program's marker believed while the hub can be asked.
    fs::write(marker(TEMPLATE), "").unwrap();
    setup.convert().assert_has(TEMPLATE_KEY, "first");
    assert!(!marker(TEMPLATE).exists());
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let setup = Setup::new();
    setup.hub.state().faults = vec![("HEAD", TEMPLATE, Fault::Status(503)); 5];
    assert_fails(setup.try_convert(), "cannot fetch chat_template.jinja of owner/tiny: the hub answers 503");
    setup.hub.state().faults = vec![("HEAD", TEMPLATE, Fault::Status(429)), ("GET", WEIGHTS, Fault::Status(502))];
    setup.convert().assert_has(TEMPLATE_KEY, "first");
}

#[test]
fn a_download_that_breaks_off_is_resumed() {
    for faults in [vec![Fault::Cut], vec![Fault::Cut, Fault::IgnoreRange]] {
        let setup = Setup::new();
        setup.hub.state().faults = faults.into_iter().map(|fault| ("GET", WEIGHTS, fault)).collect();
        setup.convert();
        assert_eq!(setup.hub.downloads(WEIGHTS), [String::new(), format!("bytes={}-", setup.files[WEIGHTS].len() / 2)]);
        setup.assert_weights_are_cached();
    }
}

#[test]
fn a_killed_run_leaves_only_a_partial_blob_which_the_next_completes() {
    let setup = Setup::new();
    setup.hub.state().faults.push(("GET", WEIGHTS, Fault::Stall));
    let mut child = setup.command().stderr(Stdio::null()).spawn().unwrap();
    let partial = setup.cached(&format!("{}.incomplete", setup.blob(WEIGHTS)));
    let half = setup.files[WEIGHTS].len() as u64 / 2;
    while !fs::metadata(&partial).is_ok_and(|metadata| metadata.len() == half) {
        assert!(child.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    child.wait().unwrap();

    setup.convert();
    assert_eq!(setup.hub.downloads(WEIGHTS), [String::new(), format!("bytes={half}-")]);
    setup.assert_weights_are_cached();
    let count = |folder: &Path| fs::read_dir(folder).unwrap().count();
    assert_eq!(count(&setup.cached("blobs")), setup.files.len());
    assert_eq!(count(&setup.cached(&format!("snapshots/{}", digest(&setup.files)))), setup.files.len());
    assert_eq!(count(setup.home.path()), 2);
}

#[test]
fn offline_only_the_cache_is_used() {
    let setup = Setup::new();
    let offline = || Converted::by(setup.command().env("HF_HUB_OFFLINE", "1"));
    assert_fails(offline(), "it is not in the cache: HF_HUB_OFFLINE is set");
    assert!(setup.hub.state().requests.is_empty());

    let online = setup.convert();
    setup.hub.state().requests.clear();
    assert!(offline().unwrap().file == online.file);
    fs::remove_file(setup.cached(&setup.blob(TEMPLATE))).unwrap();
    assert_fails(offline(), "cannot fetch chat_template.jinja");
    assert!(setup.hub.state().requests.is_empty());
}

#[test]
fn the_cache_serves_while_the_hub_is_down() {
    let setup = Setup::new();
    let first = setup.convert();
    setup.hub.state().faults.push(("HEAD", "config.json", Fault::Status(503)));
    let second = setup.convert();
    assert!(second.file == first.file && second.stderr.contains("using the cached commit"));
}

#[test]
fn no_proxy_exempts_the_hub() {
    let setup = Setup::new();
    let proxy = MockHub::new(&setup.with_template("through the proxy"));
    let convert =
        |no_proxy| Converted::by(setup.command().env("HTTP_PROXY", &proxy.endpoint).env("NO_PROXY", no_proxy));
    convert("other.example,127.0.0.1").unwrap().assert_has(TEMPLATE_KEY, "first");
    assert!(proxy.state().requests.is_empty());
    convert("other.example").unwrap().assert_has(TEMPLATE_KEY, "through the proxy");
}

#[test]
fn only_the_hub_sees_the_token() {
    let setup = Setup::new();
    let storage = MockHub::new(&setup.files);
    setup.hub.state().faults.push(("GET", WEIGHTS, Fault::Redirect(storage.endpoint.clone())));
    fs::write(setup.home.path().join("token"), "made-up\r\n").unwrap();
    setup.convert();
    assert!(setup.hub.state().requests.iter().all(|request| request.headers["authorization"] == "Bearer made-up"));
    assert_eq!(storage.downloads(WEIGHTS).len(), 1);
    assert!(storage.state().requests.iter().all(|request| !request.headers.contains_key("authorization")));
}
