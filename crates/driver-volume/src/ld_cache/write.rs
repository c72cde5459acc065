use super::{BYTE_ORDER, Cache, EXTENSION_MAGIC, HWCAPS_TAG, NEW_ENTRY_BYTES, NEW_HEADER_BYTES, NEW_MAGIC};

impl Cache<'_> {
    /// The cache as a file in the new format.
    pub fn to_bytes(&self) -> Vec<u8> {
        let strings_start = NEW_HEADER_BYTES + self.libraries.len() * NEW_ENTRY_BYTES;
        let mut strings = Vec::new();
        let mut add_string = |string: &[u8]| {
            let start = strings_start + strings.len();
            strings.extend_from_slice(string);
            strings.push(0);
            start
        };

        let mut entries = Vec::with_capacity(strings_start);
        for library in &self.libraries {
            let path = add_string(library.path);
            let name = match library.path.strip_suffix(library.name) {
                Some(directory) => path + directory.len(),
                None => add_string(library.name),
            };
            entries.extend(library.flags.to_ne_bytes());
            entries.extend(words([name, path]));
            entries.extend(library.os_version.to_ne_bytes());
            entries.extend(library.hwcap.to_ne_bytes());
        }
        let hwcaps: Vec<usize> = self.hwcaps.iter().map(|name| add_string(name)).collect();
        let extensions =
            if hwcaps.is_empty() { 0 } else { (strings_start + strings.len()).next_multiple_of(4) };

        let mut file = NEW_MAGIC.to_vec();
        file.extend(words([self.libraries.len(), strings.len()]));
        file.extend([BYTE_ORDER, 0, 0, 0]);
        file.extend(words([extensions, 0, 0, 0]));
        file.append(&mut entries);
        file.append(&mut strings);
        if !hwcaps.is_empty() {
            file.resize(extensions, 0);
            let (sections, flags, names_start) = (1, 0, extensions + 24);
            file.extend(EXTENSION_MAGIC.to_ne_bytes());
            file.extend(words([sections, HWCAPS_TAG as usize, flags, names_start, hwcaps.len() * 4]));
            file.extend(words(hwcaps));
        }
        file
    }
}

/// The reader's limits keep every count and offset far below 2^32.
fn words(values: impl IntoIterator<Item = usize>) -> impl Iterator<Item = u8> {
    values.into_iter().flat_map(|value| u32::try_from(value).unwrap_or(u32::MAX).to_ne_bytes())
}
