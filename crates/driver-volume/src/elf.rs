//! Reads an ELF file's metadata with a few small reads, because driver libraries reach 100 MB.

use std::io::{self, Read, Seek, SeekFrom};

use goblin::container::{Container, Ctx};
use goblin::elf::dynamic::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, Dynamic};
use goblin::elf::header::{self, Header};
use goblin::elf::program_header::{PT_DYNAMIC, PT_INTERP, PT_LOAD, PT_NOTE};
use goblin::elf::section_header::SHT_NOTE;
use goblin::elf::{ProgramHeader, SectionHeader};

/// The most that is read of any one table or note section.
const MAX_TABLE_BYTES: u64 = 256 << 10;
const MAX_NAME_BYTES: u64 = 512;
const MAX_RUN_PATH_BYTES: u64 = 32 << 10;
const MAX_NAMES: usize = 256;
const MAX_NOTE_REGIONS: usize = 32;

/// Why a file is not a usable ELF file.
#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    /// The file has no ELF header, as with a script.
    #[error("not an ELF file")]
    NotElf,
    /// The file ends early, for example while an installer is still writing it.
    #[error("truncated ELF file")]
    Truncated,
    /// The file's headers are inconsistent.
    #[error("malformed ELF file: {0}")]
    Malformed(String),
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<goblin::error::Error> for ElfError {
    fn from(error: goblin::error::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// The architectures that NVIDIA ships libraries for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Machine {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86, whose programs also run on 64-bit x86.
    I386,
    /// 64-bit Arm.
    Aarch64,
}

impl Machine {
    /// The machine that this code was built for.
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// The 32-bit machine whose programs also run on this one.
    pub fn companion(self) -> Option<Self> {
        (self == Self::X86_64).then_some(Self::I386)
    }

    /// The architecture's name in Debian's library directories.
    pub fn triplet(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64-linux-gnu",
            Self::I386 => "i386-linux-gnu",
            Self::Aarch64 => "aarch64-linux-gnu",
        }
    }

    /// The path at which this architecture's programs expect glibc's loader.
    pub fn loader(self) -> &'static str {
        match self {
            Self::X86_64 => "/lib64/ld-linux-x86-64.so.2",
            Self::I386 => "/lib/ld-linux.so.2",
            Self::Aarch64 => "/lib/ld-linux-aarch64.so.1",
        }
    }

    /// The volume's directory for this architecture's libraries.
    pub fn volume_directory(self) -> &'static str {
        if self == Self::I386 { "lib" } else { "lib64" }
    }
}

/// A vendor's note.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    /// Who defined it, such as `GNU`.
    pub owner: String,
    /// Its type, in the owner's numbering.
    pub kind: u32,
    /// Its content.
    pub data: Vec<u8>,
}

/// The dynamic loader that a program names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interpreter {
    /// Its path.
    pub path: String,
    /// The offset of the path in the file.
    pub offset: u64,
}

/// The metadata of one ELF file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Elf {
    /// `None` for any other architecture, class or byte order.
    pub machine: Option<Machine>,
    /// `None` for a library or a static program.
    pub interpreter: Option<Interpreter>,
    /// The SONAME, by which programs ask for the library.
    pub soname: Option<String>,
    /// The libraries that the file is linked to (`DT_NEEDED`).
    pub needed: Vec<String>,
    /// Its RUNPATH, or else its RPATH, with colons between the directories.
    pub run_path: String,
    /// Its notes.
    pub notes: Vec<Note>,
}

impl Elf {
    /// Reads the headers, the dynamic section and the notes.
    pub fn read(mut file: impl Read + Seek) -> Result<Self, ElfError> {
        let size = file.seek(SeekFrom::End(0))?;
        let mut file = Ranges { file, size };
        let start = file.read(0, size.min(64))?;
        if !start.starts_with(header::ELFMAG) {
            return Err(ElfError::NotElf);
        }
        let header = goblin::elf::Elf::parse_header(&start)?;
        let ctx = Ctx::new(header.container()?, header.endianness()?);
        let Some(machine) = machine_of(&header, ctx) else { return Ok(Self::default()) };

        let count = usize::from(header.e_phnum);
        let table = file.read(header.e_phoff, (count * ProgramHeader::size(ctx)) as u64)?;
        let segments = ProgramHeader::parse(&table, 0, count, ctx)?;
        for segment in segments.iter().filter(|segment| segment.p_type == PT_LOAD) {
            file.check(segment.p_offset, segment.p_filesz)?;
        }

        let interpreter = segments.iter().find(|segment| segment.p_type == PT_INTERP).map(|segment| {
            let offset = segment.p_offset;
            file.text(offset, MAX_NAME_BYTES).map(|path| Interpreter { path, offset })
        });
        let mut elf = Self {
            machine: Some(machine),
            interpreter: interpreter.transpose()?,
            notes: read_notes(&mut file, &header, &segments, ctx),
            ..Self::default()
        };
        elf.read_names(&mut file, segments, ctx)?;
        Ok(elf)
    }

    /// The oldest kernel that its GNU ABI note allows.
    pub fn kernel_abi(&self) -> Option<[u32; 3]> {
        let note = self.notes.iter().find(|note| note.owner == "GNU" && note.kind == 1)?;
        Some([word(&note.data, 4)?, word(&note.data, 8)?, word(&note.data, 12)?])
    }

    fn read_names<F: Read + Seek>(
        &mut self,
        file: &mut Ranges<F>,
        mut segments: Vec<ProgramHeader>,
        ctx: Ctx,
    ) -> Result<(), ElfError> {
        segments.retain(|segment| matches!(segment.p_type, PT_LOAD | PT_DYNAMIC));
        let Some(segment) = segments.iter_mut().find(|segment| segment.p_type == PT_DYNAMIC) else {
            return Ok(());
        };
        let table = file.read(segment.p_offset, segment.p_filesz)?;
        // goblin expects the whole file but gets only this segment, so the segment's offset becomes 0.
        segment.p_offset = 0;
        let Some(dynamic) = Dynamic::parse(&table, &segments, ctx)? else { return Ok(()) };

        let is_text = |tag| matches!(tag, DT_SONAME | DT_NEEDED | DT_RPATH | DT_RUNPATH);
        for entry in dynamic.dyns.iter().filter(|entry| is_text(entry.d_tag)).take(MAX_NAMES) {
            let offset = (dynamic.info.strtab as u64).saturating_add(entry.d_val);
            match entry.d_tag {
                DT_SONAME => self.soname = Some(file.text(offset, MAX_NAME_BYTES)?),
                DT_NEEDED => self.needed.push(file.text(offset, MAX_NAME_BYTES)?),
                // A loader ignores RPATH where there is a RUNPATH.
                DT_RPATH if !self.run_path.is_empty() => {}
                _ => self.run_path = file.text(offset, MAX_RUN_PATH_BYTES)?,
            }
        }
        Ok(())
    }
}

fn machine_of(header: &Header, ctx: Ctx) -> Option<Machine> {
    match (header.e_machine, ctx.container, ctx.is_little_endian()) {
        (header::EM_X86_64, Container::Big, true) => Some(Machine::X86_64),
        (header::EM_AARCH64, Container::Big, true) => Some(Machine::Aarch64),
        (header::EM_386, Container::Little, true) => Some(Machine::I386),
        _ => None,
    }
}

/// Reads notes from both sections and segments: not every note is in a segment, and sections may be stripped.
/// A loader needs no notes, so damaged ones are skipped without an error.
fn read_notes<F: Read + Seek>(
    file: &mut Ranges<F>,
    header: &Header,
    segments: &[ProgramHeader],
    ctx: Ctx,
) -> Vec<Note> {
    let count = usize::from(header.e_shnum);
    let table = file.read(header.e_shoff, (count * SectionHeader::size(ctx)) as u64).unwrap_or_default();
    let sections = SectionHeader::parse_from(&table, 0, count, ctx).unwrap_or_default();
    let in_sections = sections.iter().filter(|s| s.sh_type == SHT_NOTE).map(|s| (s.sh_offset, s.sh_size));
    let in_segments = segments.iter().filter(|s| s.p_type == PT_NOTE).map(|s| (s.p_offset, s.p_filesz));

    let mut notes = Vec::new();
    for (offset, size) in in_sections.chain(in_segments).take(MAX_NOTE_REGIONS) {
        let region = file.read(offset, size).unwrap_or_default();
        let mut rest = region.as_slice();
        while let Some(note) = take_note(&mut rest).filter(|_| notes.len() < MAX_NAMES) {
            notes.push(note);
        }
    }
    notes
}

fn take_note(bytes: &mut &[u8]) -> Option<Note> {
    let (owner_size, data_size) = (word(bytes, 0)? as usize, word(bytes, 4)? as usize);
    let data_start = 12 + owner_size.next_multiple_of(4);
    let owner = String::from_utf8_lossy(bytes.get(12..12 + owner_size)?).trim_end_matches('\0').into();
    let note =
        Note { owner, kind: word(bytes, 8)?, data: bytes.get(data_start..data_start + data_size)?.to_vec() };
    *bytes = bytes.get(data_start + data_size.next_multiple_of(4)..).unwrap_or_default();
    Some(note)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// A file that is read in checked, bounded pieces.
struct Ranges<F> {
    file: F,
    size: u64,
}

impl<F: Read + Seek> Ranges<F> {
    fn check(&self, offset: u64, length: u64) -> Result<(), ElfError> {
        offset.checked_add(length).filter(|end| *end <= self.size).map(drop).ok_or(ElfError::Truncated)
    }

    fn text(&mut self, offset: u64, limit: u64) -> Result<String, ElfError> {
        let bytes = self.read(offset, limit.min(self.size.saturating_sub(offset)))?;
        let text = std::ffi::CStr::from_bytes_until_nul(&bytes);
        Ok(text.map_err(|_| ElfError::Malformed("a name has no end".into()))?.to_string_lossy().into_owned())
    }

    fn read(&mut self, offset: u64, length: u64) -> Result<Vec<u8>, ElfError> {
        self.check(offset, length)?;
        let Some(length) = usize::try_from(length).ok().filter(|_| length <= MAX_TABLE_BYTES) else {
            return Err(ElfError::Malformed(format!("a table is over the limit of {MAX_TABLE_BYTES} bytes")));
        };
        let mut bytes = vec![0; length];
        self.file.seek(SeekFrom::Start(offset))?;
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
