//! Encodes the few BPF instructions that the program uses.

use std::os::fd::RawFd;

/// `R0` holds results. A call takes `R1` to `R4` and overwrites them; `R6` to `R9` survive it.
#[derive(Clone, Copy)]
pub(super) enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R4 = 4,
    R6 = 6,
    R7 = 7,
    R8 = 8,
    R9 = 9,
    /// The frame pointer. The stack lies below it.
    Frame = 10,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Width {
    U32 = 0x00,
    U64 = 0x18,
}

/// A jump's opcode.
#[derive(Clone, Copy)]
pub(super) enum Test {
    Equal = 0x15,
    Unequal = 0x55,
    Less = 0xa5,
    /// Compares the low 32 bits, so that a constant is not sign-extended.
    Equal32 = 0x16,
    Unequal32 = 0x56,
}

/// The BPF helper functions, with the kernel's numbers.
#[derive(Clone, Copy)]
pub(super) enum Function {
    MapLookup = 1,
    MapUpdate = 2,
    CurrentCgroup = 80,
    CurrentAncestorCgroup = 123,
}

/// A place to jump to.
#[derive(Clone, Copy)]
pub(super) struct Label(usize);

#[derive(Default)]
pub(super) struct Assembler {
    code: Vec<[u8; 8]>,
    places: Vec<Option<usize>>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    pub(super) fn label(&mut self) -> Label {
        self.places.push(None);
        Label(self.places.len() - 1)
    }

    pub(super) fn place(&mut self, label: Label) {
        self.places[label.0] = Some(self.code.len());
    }

    pub(super) fn set(&mut self, target: Register, value: impl Into<Operand>) {
        self.operate(0xb7, target, value.into());
    }

    pub(super) fn add(&mut self, target: Register, value: impl Into<Operand>) {
        self.operate(0x07, target, value.into());
    }

    pub(super) fn and(&mut self, target: Register, mask: i32) {
        self.operate(0x57, target, mask.into());
    }

    pub(super) fn set_u64(&mut self, target: Register, value: u64) {
        let half = |shift: u32| ((value >> shift & 0xffff_ffff) as u32).cast_signed();
        self.emit(0x18, target as u8, 0, 0, half(0));
        self.emit(0, 0, 0, 0, half(32));
    }

    /// The kernel puts the map's address in place of its descriptor.
    pub(super) fn set_map(&mut self, target: Register, map: RawFd) {
        self.emit(0x18, target as u8, 1, 0, map);
        self.emit(0, 0, 0, 0, 0);
    }

    pub(super) fn load_u32(&mut self, target: Register, base: Register, offset: i16) {
        self.emit(0x61, target as u8, base as u8, offset, 0);
    }

    /// Stores on the stack.
    pub(super) fn store(&mut self, width: Width, offset: i16, value: impl Into<Operand>) {
        let (width, frame) = (width as u8, Register::Frame as u8);
        match value.into() {
            Operand::Register(source) => self.emit(0x63 | width, frame, source as u8, offset, 0),
            Operand::Constant(constant) => self.emit(0x62 | width, frame, 0, offset, constant),
        }
    }

    pub(super) fn jump_if(&mut self, left: Register, test: Test, right: impl Into<Operand>, to: Label) {
        self.jumps.push((self.code.len(), to));
        self.operate(test as u8, left, right.into());
    }

    pub(super) fn jump(&mut self, to: Label) {
        self.jumps.push((self.code.len(), to));
        self.emit(0x05, 0, 0, 0, 0);
    }

    pub(super) fn call(&mut self, function: Function) {
        self.emit(0x85, 0, 0, 0, function as i32);
    }

    pub(super) fn exit_with(&mut self, result: i32) {
        self.set(Register::R0, result);
        self.emit(0x95, 0, 0, 0, 0);
    }

    /// Resolves the jumps. `None` if a label was never placed, or a jump is too long to encode.
    pub(super) fn finish(mut self) -> Option<Vec<[u8; 8]>> {
        for (from, Label(label)) in self.jumps {
            let distance = i16::try_from(self.places[label]?.checked_signed_diff(from + 1)?).ok()?;
            self.code[from][2..4].copy_from_slice(&distance.to_ne_bytes());
        }
        Some(self.code)
    }

    fn operate(&mut self, opcode: u8, target: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => self.emit(opcode | 0x08, target as u8, source as u8, 0, 0),
            Operand::Constant(constant) => self.emit(opcode, target as u8, 0, 0, constant),
        }
    }

    fn emit(&mut self, opcode: u8, target: u8, source: u8, offset: i16, constant: i32) {
        let registers =
            if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), constant.to_ne_bytes());
        self.code.push([opcode, registers, a, b, c, d, e, f]);
    }
}
