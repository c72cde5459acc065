use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cdi::{FileError, Format, Spec, SpecDir};
use serde_json::json;

use crate::{plain_spec, spec_with};

fn names(directory: &Path) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn switching_the_format_removes_the_other_file() {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("not/yet/there");
    let (json, yaml) = (SpecDir::new(&directory, Format::Json), SpecDir::new(&directory, Format::Yaml));

    json.write("a.b", &plain_spec()).unwrap();
    assert_eq!(yaml.read("a.b").unwrap(), Some(plain_spec()));
    yaml.write("a.b", &plain_spec()).unwrap();
    assert_eq!(names(&directory), ["a.b.yaml"]);

    json.remove("a.b").unwrap();
    json.remove("a.b").unwrap();
    assert_eq!(json.read("a.b").unwrap(), None);
}

#[test]
fn an_unchanged_or_invalid_spec_leaves_the_file_alone() {
    let root = tempfile::tempdir().unwrap();
    let specs = SpecDir::new(root.path(), Format::Json);
    let path = specs.write("a", &plain_spec()).unwrap();
    let inode = fs::metadata(&path).unwrap().ino();

    specs.write("a", &plain_spec()).unwrap();
    assert!(matches!(specs.write("a", &spec_with(json!({}))), Err(FileError::Content { .. })));
    assert!(matches!(specs.write("../a", &plain_spec()), Err(FileError::Name(_))));
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
    assert_eq!(names(root.path()), ["a.json"]);
}

#[test]
fn a_reader_never_sees_half_a_spec() {
    let root = tempfile::tempdir().unwrap();
    let specs = SpecDir::new(root.path(), Format::Json);
    let path = specs.write("a", &plain_spec()).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for size in 0..100 {
                specs
                    .write("a", &spec_with(json!({"env": [format!("A={}", "x".repeat(size * 100))]})))
                    .unwrap();
            }
        });
        while !writer.is_finished() {
            assert!(Spec::parse(&fs::read(&path).unwrap()).is_ok());
        }
    });
}
