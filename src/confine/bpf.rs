//! A seccomp filter as a list of rules. One filter carries several actions, which spares a cell
//! the cost of installing one for each.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};
use nix::errno::Errno;

#[cfg(target_arch = "x86_64")]
const NATIVE_ARCHITECTURE: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
const NATIVE_ARCHITECTURE: u32 = 0xC000_00B7;
/// Call numbers from here up belong to the x32 ABI.
const FIRST_X32_NUMBER: u32 = 0x4000_0000;

// Offsets in `struct seccomp_data`.
const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

/// What the kernel does with a call.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Action {
    Allow,
    /// Skips the call, which returns this error number.
    Fail(i32),
    /// Suspends the call until the syscall broker replies.
    Notify,
}

/// A test that 32 bits of an argument, under a mask, have a value.
#[derive(Clone, Copy)]
pub(super) struct Condition {
    offset: u32,
    mask: u32,
    value: u32,
}

/// The low half of argument `index` is `value` under `mask`.
pub(super) fn equals_masked(index: u32, mask: i32, value: i32) -> Condition {
    Condition { offset: ARGUMENTS_OFFSET + 8 * index, mask: mask as u32, value: value as u32 }
}

pub(super) fn equals(index: u32, value: i32) -> Condition {
    equals_masked(index, -1, value)
}

pub(super) fn has_flag(index: u32, flag: i32) -> Condition {
    equals_masked(index, flag, flag)
}

/// Both halves of argument `index` are zero.
pub(super) fn is_null(index: u32) -> [Condition; 2] {
    let low_half = equals(index, 0);
    [low_half, Condition { offset: low_half.offset + 4, ..low_half }]
}

/// A BPF program. The first rule that names a call decides it.
pub(super) struct Filter(Vec<sock_filter>);

fn encode_statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn encode_load(offset: u32) -> sock_filter {
    encode_statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn encode_jump(test: u32, k: u32, if_true: usize, if_false: usize) -> sock_filter {
    let to_offset = |distance: usize| u8::try_from(distance).expect("a rule of under 256 instructions");
    sock_filter { jt: to_offset(if_true), jf: to_offset(if_false), ..encode_statement(BPF_JMP | test | BPF_K, k) }
}

fn encode_return(action: Action) -> sock_filter {
    let value = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
    };
    encode_statement(BPF_RET | BPF_K, value)
}

impl Filter {
    /// A filter that refuses other architectures' calls, and allows those that no rule names.
    pub fn new() -> Self {
        let unknown = encode_return(Action::Fail(libc::ENOSYS));
        Self(vec![
            encode_load(ARCHITECTURE_OFFSET),
            encode_jump(BPF_JEQ, NATIVE_ARCHITECTURE, 1, 0),
            unknown,
            encode_load(NUMBER_OFFSET),
            encode_jump(BPF_JGE, FIRST_X32_NUMBER, 0, 1),
            unknown,
        ])
    }

    /// Gives each of `calls` the same `action`, whatever its arguments.
    pub fn add_rule(&mut self, calls: &[c_long], action: Action) {
        for (index, call) in calls.iter().enumerate() {
            let remaining_count = calls.len() - 1 - index;
            self.0.push(encode_jump(BPF_JEQ, *call as u32, remaining_count, usize::from(remaining_count == 0)));
        }
        self.0.extend((!calls.is_empty()).then(|| encode_return(action)));
    }

    /// Gives `call` the action of the first of `cases` whose conditions are all true, or else `default_action`.
    pub fn add_conditional_rule(&mut self, call: c_long, cases: &[(&[Condition], Action)], default_action: Action) {
        let mut body = Vec::new();
        for (conditions, action) in cases {
            for (index, Condition { offset, mask, value }) in conditions.iter().enumerate() {
                let rest_of_case = (conditions.len() - 1 - index) * 3 + 1;
                body.extend([encode_load(*offset), encode_statement(BPF_ALU | BPF_AND | BPF_K, *mask)]);
                body.push(encode_jump(BPF_JEQ, *value, 0, rest_of_case));
            }
            body.push(encode_return(*action));
        }
        body.push(encode_return(default_action));
        self.0.push(encode_jump(BPF_JEQ, call as u32, 0, body.len()));
        self.0.extend(body);
    }

    /// Applies the filter to this thread and all that it starts.
    pub fn install(&self) -> io::Result<()> {
        self.load(0)?;
        Ok(())
    }

    /// As [`Self::install`], and returns the listener on which each [`Action::Notify`] arrives.
    pub fn install_with_listener(&self) -> io::Result<OwnedFd> {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // From Linux 5.19, only a fatal signal interrupts a call that the broker may have performed.
        let listener = match self.load(flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(Errno::EINVAL) => self.load(flags),
            result => result,
        }?;
        // SAFETY: with these flags the result is a new descriptor that nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
    }

    fn to_instructions(&self) -> Vec<sock_filter> {
        [&self.0[..], &[encode_return(Action::Allow)]].concat()
    }

    fn load(&self, flags: libc::c_ulong) -> nix::Result<c_long> {
        let mut instructions = self.to_instructions();
        let program = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
        // SAFETY: `program` points at `len` instructions, which the kernel copies.
        let result =
            unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
        Errno::result(result)
    }
}

#[cfg(test)]
mod tests {
    use super::Action::{Allow, Fail, Notify};
    use super::*;

    impl Filter {
        /// The action for a native `call`. Missing `arguments` are zero.
        pub(in crate::confine) fn evaluate(&self, call: c_long, arguments: &[u64]) -> Action {
            interpret(&self.to_instructions(), NATIVE_ARCHITECTURE, call, arguments)
        }
    }

    /// Runs `program` as the kernel does.
    fn interpret(program: &[sock_filter], architecture: u32, call: c_long, arguments: &[u64]) -> Action {
        let mut words = vec![call as u32, architecture, 0, 0];
        words.extend(arguments.iter().flat_map(|argument| [*argument as u32, (argument >> 32) as u32]));
        words.resize(16, 0);
        let (mut counter, mut accumulator) = (0_usize, 0_u32);
        loop {
            let sock_filter { code, jt, jf, k } = program[counter];
            let get_offset = |is_true: bool| usize::from(if is_true { jt } else { jf });
            counter += 1;
            match u32::from(code) {
                code if code == BPF_LD | BPF_W | BPF_ABS => accumulator = words[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => accumulator &= k,
                code if code == BPF_JMP | BPF_JEQ => counter += get_offset(accumulator == k),
                code if code == BPF_JMP | BPF_JGE => counter += get_offset(accumulator >= k),
                BPF_RET if k == libc::SECCOMP_RET_ALLOW => return Allow,
                BPF_RET if k == libc::SECCOMP_RET_USER_NOTIF => return Notify,
                BPF_RET => return Fail((k ^ libc::SECCOMP_RET_ERRNO) as i32),
                code => panic!("unknown instruction {code:#x}"),
            }
        }
    }

    #[test]
    fn other_architectures_and_x32_are_refused() {
        let filter = Filter::new();
        assert_eq!(filter.evaluate(1, &[]), Allow);
        assert_eq!(filter.evaluate(c_long::from(FIRST_X32_NUMBER) + 1, &[]), Fail(libc::ENOSYS));
        assert_eq!(interpret(&filter.to_instructions(), 0x4000_0003, 1, &[]), Fail(libc::ENOSYS));
    }

    #[test]
    fn a_pointer_is_null_only_if_both_halves_are() {
        let mut filter = Filter::new();
        filter.add_conditional_rule(1, &[(&is_null(1), Allow)], Notify);
        for (pointer, expected) in [(0, Allow), (1, Notify), (1 << 32, Notify)] {
            assert_eq!(filter.evaluate(1, &[7, pointer, 7]), expected, "{pointer:#x}");
        }
    }

    /// A rule as its calls, its cases as `(index, mask, value)` conditions with an action, and its default.
    type Rule = (Vec<c_long>, Vec<(Vec<(u32, i32, i32)>, Action)>, Action);

    fn generate_rule(random: &mut fastrand::Rng, filter: &mut Filter) -> Rule {
        let default_action = Fail(random.i32(1..100));
        if random.bool() {
            let calls: Vec<c_long> = (0..random.usize(..4)).map(|_| random.i64(0..12)).collect();
            filter.add_rule(&calls, default_action);
            return (calls, Vec::new(), default_action);
        }
        let (mut cases, mut encoded_cases) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(..4) {
            let tests: Vec<_> = (0..random.usize(..3)).map(|_| (random.u32(..6), 3, random.i32(0..4))).collect();
            let conditions: Vec<_> =
                tests.iter().map(|&(index, mask, value)| equals_masked(index, mask, value)).collect();
            let action = Fail(random.i32(100..200));
            cases.push((tests, action));
            encoded_cases.push((conditions, action));
        }
        let borrowed_cases: Vec<_> =
            encoded_cases.iter().map(|(conditions, action)| (&conditions[..], *action)).collect();
        let call = random.i64(0..12);
        filter.add_conditional_rule(call, &borrowed_cases, default_action);
        (vec![call], cases, default_action)
    }

    #[test]
    fn random_filters_decide_by_the_first_matching_rule_and_case() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut filter = Filter::new();
            let rules: Vec<Rule> = (0..6).map(|_| generate_rule(&mut random, &mut filter)).collect();
            for _ in 0..50 {
                let (call, arguments) = (random.i64(0..12), [(); 6].map(|()| random.u64(..)));
                let is_true =
                    |&(index, mask, value): &(u32, i32, i32)| arguments[index as usize] as i32 & mask == value;
                let expected = rules.iter().find(|rule| rule.0.contains(&call)).map_or(Allow, |(_, cases, default)| {
                    cases.iter().find(|(tests, _)| tests.iter().all(is_true)).map_or(*default, |(_, action)| *action)
                });
                assert_eq!(filter.evaluate(call, &arguments), expected, "{rules:?}");
            }
        }
    }
}
