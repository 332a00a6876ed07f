//! Parses a Python pickle of protocol 2 to 5 as plain data.
//!
//! Nothing is imported, called or built: an opcode that asks for that is refused. The one class that is let through,
//! `OrderedDict`, becomes a dict like any other.

mod input;
mod store;

use self::input::Input;
pub(crate) use self::store::{Kind, Store, Value};
use crate::Error;
use crate::error::quote;
use crate::limits::{
    PICKLE_MEMORY_BYTES, PICKLE_MEMORY_PER_BYTE, PICKLE_NESTING, PICKLE_OPCODES_PER_DICT, PICKLE_STACK,
    PICKLE_TEXT_BYTES,
};
use crate::source::Source;

/// The opcodes, under the names that Python's `pickletools` gives them.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const PERSID: u8 = b'P';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const INST: u8 = b'i';
    pub const LONG_BINGET: u8 = b'j';
    pub const OBJ: u8 = b'o';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const EXT1: u8 = 0x82;
    pub const EXT4: u8 = 0x84;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8A;
    pub const LONG4: u8 = 0x8B;
    pub const SHORT_BINUNICODE: u8 = 0x8C;
    pub const BINUNICODE8: u8 = 0x8D;
    pub const BINBYTES8: u8 = 0x8E;
    pub const EMPTY_SET: u8 = 0x8F;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
}

/// PyTorch's viewer puts up to this many NULs after a pickle.
const VIEWER_PADDING: usize = 3;

const ONLY_DATA: &str = "a snapshot is plain data, and nothing in a pickle is ever run";

/// The pickle's data, and its outermost value.
pub(crate) fn parse(source: Source<'_>) -> Result<(Store, Value), Error> {
    let mut parser = Parser {
        input: Input::new(source),
        store: Store::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        since_dict: 0,
    };
    while parser.step()? {}
    let ([root], []) = (&parser.stack[..], &parser.marks[..]) else {
        return Err(parser.damaged());
    };
    // Reading to the end is also what makes a decompressor compare its checksum.
    let mut padding = 0..VIEWER_PADDING;
    while !parser.input.at_end()? {
        if padding.next().is_none() || parser.input.array()? != [0] {
            return Err(parser.input.refuse("more follows its end; write each snapshot to a file of its own"));
        }
    }
    Ok((parser.store, *root))
}

struct Parser<'a> {
    input: Input<'a>,
    store: Store,
    stack: Vec<Value>,
    /// The stack's height at each open mark. Nothing below the last may be popped.
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// Opcodes since the last new dict. A snapshot is made of small dicts, so this tells early what is none.
    since_dict: usize,
}

impl Parser<'_> {
    /// Takes one opcode. False if that was the last.
    #[inline]
    fn step(&mut self) -> Result<bool, Error> {
        let [opcode] = self.input.array()?;
        self.since_dict += 1;
        if self.since_dict > PICKLE_OPCODES_PER_DICT {
            return Err(self.past(PICKLE_OPCODES_PER_DICT, "opcodes in a row that make no dict"));
        }
        match opcode {
            op::BINGET => self.sized::<1>(Self::get)?,
            op::LONG_BINGET => self.sized::<4>(Self::get)?,
            op::MEMOIZE => self.put(self.memo.len() as u64)?,
            op::BINPUT => self.sized::<1>(Self::put)?,
            op::LONG_BINPUT => self.sized::<4>(Self::put)?,

            op::NONE => self.push(Value::NONE)?,
            op::NEWTRUE => self.push(Value::TRUE)?,
            op::NEWFALSE => self.push(Value::OTHER)?,
            op::BINFLOAT => self.sized::<8>(|parser, _| parser.push(Value::OTHER))?,
            op::BININT1 => self.sized::<1>(Self::number)?,
            op::BININT2 => self.sized::<2>(Self::number)?,
            op::BININT => self.signed(4)?,
            op::LONG1 => self.sized::<1>(Self::signed)?,
            op::LONG4 => self.sized::<4>(Self::signed)?,
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING | op::SHORT_BINBYTES => self.sized::<1>(Self::text)?,
            op::BINUNICODE | op::BINSTRING | op::BINBYTES => self.sized::<4>(Self::text)?,
            op::BINUNICODE8 | op::BINBYTES8 | op::BYTEARRAY8 => self.sized::<8>(Self::text)?,

            op::MARK if self.marks.len() == PICKLE_NESTING => return Err(self.past(PICKLE_NESTING, "nested levels")),
            op::MARK => self.marks.push(self.stack.len()),
            op::EMPTY_DICT => self.dict()?,
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => self.tuple(self.stack.len())?,
            op::TUPLE1..=op::TUPLE3 => self.tuple(self.top(usize::from(opcode - op::TUPLE1) + 1)?)?,
            op::TUPLE | op::FROZENSET => self.mark().and_then(|from| self.tuple(from))?,
            op::APPEND => self.fill(Kind::List, self.top(1)?)?,
            op::APPENDS | op::ADDITEMS => self.mark().and_then(|from| self.fill(Kind::List, from))?,
            op::SETITEM => self.fill(Kind::Dict, self.top(2)?)?,
            op::SETITEMS => self.mark().and_then(|from| self.fill(Kind::Dict, from))?,

            op::PROTO => self.sized::<1>(|_, _| Ok(()))?,
            op::FRAME => self.sized::<8>(|_, _| Ok(()))?,
            op::STOP => return Ok(false),
            _ => self.object(opcode)?,
        }
        Ok(true)
    }

    /// Calls `then` with the opcode's argument of `N` bytes.
    #[inline]
    fn sized<const N: usize>(&mut self, then: impl FnOnce(&mut Self, u64) -> Result<(), Error>) -> Result<(), Error> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.input.array::<N>()?);
        then(self, u64::from_le_bytes(bytes))
    }

    #[inline]
    fn push(&mut self, value: Value) -> Result<(), Error> {
        if self.stack.len() == PICKLE_STACK {
            return Err(self.past(PICKLE_STACK, "values that are in no list or dict yet"));
        }
        self.stack.push(value);
        Ok(())
    }

    /// Where the top `count` values start.
    #[inline]
    fn top(&self, count: usize) -> Result<usize, Error> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&from| from >= floor).ok_or_else(|| self.damaged())
    }

    fn mark(&mut self) -> Result<usize, Error> {
        self.marks.pop().ok_or_else(|| self.damaged())
    }

    #[inline]
    fn get(&mut self, index: u64) -> Result<(), Error> {
        self.push(*self.memo.get(index as usize).ok_or_else(|| self.damaged())?)
    }

    /// Python numbers its memo in order, from 0 or in old versions from 1.
    fn put(&mut self, index: u64) -> Result<(), Error> {
        let (value, index) = (self.stack[self.top(1)?], index as usize);
        if index > self.memo.len().max(1) {
            return Err(self.damaged());
        }
        self.memo.resize(self.memo.len().max(index + 1), Value::OTHER);
        self.memo[index] = value;
        Ok(())
    }

    fn number(&mut self, number: u64) -> Result<(), Error> {
        let value = self.store.add_number(number);
        self.push(value)
    }

    /// A number of `length` bytes in two's complement.
    fn signed(&mut self, length: u64) -> Result<(), Error> {
        self.check_length(length)?;
        let (mut number, mut shift, mut fits, mut last) = (0, 0, true, 0);
        self.input.pieces(length, |piece| {
            for &byte in piece {
                match u64::from(byte).checked_shl(shift) {
                    Some(bits) => number |= bits,
                    None => fits &= byte == 0,
                }
                (shift, last) = (shift + 8, byte);
            }
        })?;
        if fits && last < 0x80 { self.number(number) } else { self.push(Value::OTHER) }
    }

    fn text(&mut self, length: u64) -> Result<(), Error> {
        self.check_length(length)?;
        self.input.pieces(length, |piece| self.store.extend_text(piece))?;
        let value = self.store.end_text();
        self.check_memory()?;
        self.push(value)
    }

    fn dict(&mut self) -> Result<(), Error> {
        self.since_dict = 0;
        self.check_memory()?;
        let dict = self.store.add_container(Kind::Dict);
        self.push(dict)
    }

    fn tuple(&mut self, from: usize) -> Result<(), Error> {
        let tuple = self.store.add_container(Kind::List);
        self.store.extend(tuple, &self.stack[from..]);
        self.stack.truncate(from);
        self.push(tuple)
    }

    /// Moves the values from `from` up into the container below them.
    fn fill(&mut self, kind: Kind, from: usize) -> Result<(), Error> {
        let count = self.stack.len() - from;
        let container = self.stack[self.top(count + 1)?];
        if container.kind() != kind || (kind == Kind::Dict && count % 2 == 1) {
            return Err(self.damaged());
        }
        self.store.extend(container, &self.stack[from..]);
        self.stack.truncate(from);
        Ok(())
    }

    /// The opcodes that are not plain data.
    #[cold]
    fn object(&mut self, opcode: u8) -> Result<(), Error> {
        let name = match opcode {
            op::GLOBAL => [self.input.line()?, self.input.line()?],
            op::STACK_GLOBAL => self.pop_two()?.map(|part| self.store.text(part).unwrap_or_default().to_vec()),
            op::REDUCE => {
                let [class, arguments] = self.pop_two()?;
                if class == Value::ORDERED_DICT && self.store.items(arguments).next().is_none() {
                    return self.dict();
                }
                return Err(self.input.refuse(format!("it asks for a call; {ONLY_DATA}")));
            }
            op::BUILD | op::INST | op::OBJ | op::NEWOBJ | op::NEWOBJ_EX | op::PERSID | op::BINPERSID => {
                return Err(self.input.refuse(format!("it asks for a Python object; {ONLY_DATA}")));
            }
            op::EXT1..=op::EXT4 => return Err(self.input.refuse(format!("it asks for an extension; {ONLY_DATA}"))),
            _ => return Err(self.input.refuse(format!("no snapshot has the opcode {opcode:#04x}; is it damaged?"))),
        };
        if name == [b"collections", b"OrderedDict"] {
            return self.push(Value::ORDERED_DICT);
        }
        Err(self.input.refuse(format!("it asks for {}; {ONLY_DATA}", quote(&name.join(&b'.')))))
    }

    fn pop_two(&mut self) -> Result<[Value; 2], Error> {
        let from = self.top(2)?;
        let two = [self.stack[from], self.stack[from + 1]];
        self.stack.truncate(from);
        Ok(two)
    }

    fn check_length(&self, length: u64) -> Result<(), Error> {
        if length > PICKLE_TEXT_BYTES as u64 {
            return Err(self.past(PICKLE_TEXT_BYTES, "bytes in a string or a number"));
        }
        Ok(())
    }

    /// Called for each dict and string. The opcodes in between are few, and add little.
    fn check_memory(&self) -> Result<(), Error> {
        let bytes = self.store.bytes() + size_of_val(&*self.memo);
        if bytes as u64 > PICKLE_MEMORY_PER_BYTE * self.input.offset().max(4 << 20) {
            return Err(self.past(PICKLE_MEMORY_PER_BYTE as usize, "bytes of memory for each byte read"));
        }
        if bytes > PICKLE_MEMORY_BYTES {
            return Err(self.past(PICKLE_MEMORY_BYTES, "bytes of memory for its data"));
        }
        Ok(())
    }

    #[cold]
    fn past(&self, limit: usize, what: &str) -> Error {
        self.input.refuse(format!("more than the limit of {limit} {what}"))
    }

    #[cold]
    fn damaged(&self) -> Error {
        self.input.refuse("an opcode does not fit the values before it; the file is damaged")
    }
}
