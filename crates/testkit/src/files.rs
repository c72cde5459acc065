//! File helpers.

/// The names in a directory, sorted. An absent one has none.
pub fn names_in(directory: impl AsRef<std::path::Path>) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Writes a file, and the directories above it.
pub fn write(path: impl AsRef<std::path::Path>, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Makes a symbolic link, and the directories above it.
pub fn link(path: impl AsRef<std::path::Path>, target: impl AsRef<std::path::Path>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(target, path).unwrap();
}
