//! Tiny ELF libraries with chosen headers, for any machine. They can be judged, but not loaded.

/// `e_machine` values.
#[derive(Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Machine {
    I386 = 3,
    X86_64 = 62,
    Aarch64 = 183,
}

/// The machine that runs the tests.
pub const NATIVE: Machine = if cfg!(target_arch = "aarch64") { Machine::Aarch64 } else { Machine::X86_64 };

/// A library to be written.
pub struct Library {
    machine: Machine,
    names: Vec<(usize, String)>,
    notes: Vec<u8>,
}

impl Library {
    /// A library with this SONAME.
    pub fn new(machine: Machine, soname: &str) -> Self {
        const DT_SONAME: usize = 14;
        Self { machine, names: vec![(DT_SONAME, soname.into())], notes: Vec::new() }
    }

    /// Adds a `DT_NEEDED`.
    pub fn needs(mut self, name: &str) -> Self {
        self.names.push((1, name.into()));
        self
    }

    /// Adds a note, in a section that no segment covers.
    pub fn note(mut self, owner: &str, kind: usize, data: &[u8]) -> Self {
        self.notes.extend(fields(&[(4, owner.len() + 1), (4, data.len()), (4, kind)]));
        for part in [format!("{owner}\0").as_bytes(), data] {
            self.notes.extend(part);
            self.notes.resize(self.notes.len().next_multiple_of(4), 0);
        }
        self
    }

    /// The file.
    pub fn bytes(&self) -> Vec<u8> {
        let word = if self.machine == Machine::I386 { 4 } else { 8 };
        let (header, segment, section) = (40 + 3 * word, 8 + 6 * word, 16 + 6 * word);
        let (sections_at, strings_at) = (header + 2 * segment, header + 2 * segment + 2 * section);

        let (mut strings, mut dynamic) = (vec![0], fields(&[(word, 5), (word, strings_at)]));
        for (tag, name) in &self.names {
            dynamic.extend(fields(&[(word, *tag), (word, strings.len())]));
            strings.extend(format!("{name}\0").bytes());
        }
        dynamic.extend(fields(&[(word, 0), (word, 0)]));
        let dynamic_at = strings_at + strings.len();
        let notes_at = dynamic_at + dynamic.len();

        let mut file = fields(&[
            (4, 0x464c_457f),
            (1, word / 4),
            (1, 1),
            (2, 1),
            (8, 0),
            (2, 3),
            (2, self.machine as usize),
            (4, 1),
        ]);
        file.extend(fields(&[(word, 0), (word, header), (word, sections_at), (4, 0)]));
        file.extend(fields(&[header, segment, 2, section, 2, 0].map(|value| (2, value))));
        for (kind, at, size) in [(1, 0, notes_at), (2, dynamic_at, dynamic.len())] {
            // The flags come second in a 64-bit file, and seventh in a 32-bit one.
            file.extend(fields(&[
                (word, kind),
                (word, at),
                (word, at),
                (word, at),
                (word, size),
                (word, size),
                (8, 0),
            ]));
        }
        file.resize(sections_at + section, 0);
        file.extend(fields(&[
            (4, 0),
            (4, 7),
            (word, 0),
            (word, 0),
            (word, notes_at),
            (word, self.notes.len()),
        ]));
        file.resize(strings_at, 0);
        [file, strings, dynamic, self.notes.clone()].concat()
    }
}

/// Little-endian numbers, each with its width in bytes.
fn fields(values: &[(usize, usize)]) -> Vec<u8> {
    values.iter().flat_map(|(width, value)| value.to_le_bytes().into_iter().take(*width)).collect()
}
