//! Loads the compiled program, on top of the maps that an earlier agent left.
//!
//! aya's own loader would parse the kernel's type information, which takes more memory than the rest of the agent, and
//! can reuse a map only through a mounted BPF file system. So this uses its parts.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use aya::maps::{MapData, MapInfo, MapType};
use aya_obj::Object;
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_insn, bpf_prog_type};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::layout::{Flow, Row};
use super::verifier::Log;
use super::{Context, Error};

pub(super) struct Programs {
    pub(super) ingress: Program,
    pub(super) egress: Program,
    /// On the egress of the tunnel's links.
    pub(super) wrap: Program,
    /// On a bridge's ports.
    pub(super) lift: Program,
    /// Only ever run by the agent.
    pub(super) keep: Program,
}

pub(super) struct Loaded {
    pub(super) programs: Programs,
    pub(super) maps: HashMap<String, MapData>,
}

pub(super) struct Program {
    pub(super) name: &'static str,
    pub(super) id: u32,
    pub(super) fd: OwnedFd,
    /// How many instructions the verifier went through.
    pub(super) processed: Option<u32>,
}

/// Takes over those maps of the `attached` programs that have the expected name and shape, and creates the others.
pub(super) fn load(attached: &HashSet<u32>) -> Result<Loaded, Error> {
    // CAP_BPF would do for loading, but the next agent could not reopen the maps and would forget every connection.
    if !capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN)) {
        return Err(Error::lasting("use eBPF", "the agent needs the capability CAP_SYS_ADMIN".into()));
    }
    // Before Linux 5.11 the maps count as locked memory.
    let unlocked = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).is_ok();
    let bytes = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));
    let mut object = Object::parse(bytes).context("read the eBPF program")?;
    let inherited = maps_of(attached).context("open the earlier agent's eBPF maps")?;
    let definitions = std::mem::take(&mut object.maps);
    let mut maps = HashMap::new();
    for (name, definition) in &definitions {
        let shape = (definition.key_size(), definition.value_size(), definition.max_entries());
        let fits = |info: &&MapInfo| {
            info.name() == name.as_bytes() && (info.key_size(), info.value_size(), info.max_entries()) == shape
        };
        let map = match inherited.iter().find(fits) {
            Some(info) => MapData::from_id(info.id()),
            None => MapData::create(definition.clone(), name, None),
        };
        maps.insert(name.clone(), map.context("create an eBPF map").map_err(|error| explain(error, unlocked))?);
    }
    let sections = object.functions.keys().map(|(section, _)| *section).collect();
    let descriptors = maps.iter().map(|(name, map)| (name.as_str(), map.fd().as_fd().as_raw_fd(), &definitions[name]));
    object.relocate_maps(descriptors, &sections).context("link the eBPF program")?;

    let load = |name| {
        let code = object.programs.get(name).and_then(|program| object.functions.get(&program.function_key()));
        let code = code.ok_or(io::Error::from(io::ErrorKind::NotFound)).context("read the eBPF program")?;
        Program::load(name, &code.instructions).map_err(|error| explain(error, unlocked))
    };
    let programs = Programs {
        ingress: load("moorlb_steer")?,
        egress: load("moorlb_own")?,
        wrap: load("moorlb_wrap")?,
        lift: load("moorlb_lift")?,
        keep: load("moorlb_keep")?,
    };
    Ok(Loaded { programs, maps })
}

/// Names what can be behind the two errors that say least.
fn explain(error: Error, unlocked: bool) -> Error {
    let is = |errno| error.cause == io::Error::from_raw_os_error(errno).to_string();
    let cause = if is(libc::ENOSYS) {
        "the kernel was built without eBPF"
    } else if is(libc::EPERM) && unlocked {
        "not permitted; a seccomp or SELinux policy, or a container without the host's user namespace, can forbid it"
    } else if is(libc::EPERM) {
        "not permitted; before Linux 5.11 the agent needs CAP_SYS_RESOURCE (the chart's agent.sysResource=true, or \
         moorlb manifests --sys-resource); on later kernels, look for a seccomp or SELinux policy"
    } else {
        return error;
    };
    Error::lasting(error.action, cause.into())
}

fn maps_of(programs: &HashSet<u32>) -> io::Result<Vec<MapInfo>> {
    let mut maps = Vec::new();
    for id in programs {
        for id in describe(&open_program(*id)?)?.1 {
            maps.push(MapInfo::from_id(id).map_err(io::Error::other)?);
        }
    }
    // After an upgrade that was cut short, links can have programs of different ages.
    maps.sort_by_key(|info| std::cmp::Reverse(info.id()));
    Ok(maps)
}

#[expect(unsafe_code, reason = "calls bpf(2)")]
fn open_program(id: u32) -> io::Result<OwnedFd> {
    let mut request = zeroed();
    request.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: the request has no pointers, and the command returns a new descriptor.
    unsafe { descriptor(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut request) }
}

/// Calls `each` for the first `wanted` rows of the flow table, reading many at a time.
#[expect(unsafe_code, reason = "aya has no batch lookup")]
pub(super) fn read_rows(map: &MapData, wanted: usize, mut each: impl FnMut(&Row)) -> io::Result<()> {
    const BATCH: usize = 256;
    let info = map.info().map_err(io::Error::other)?;
    if (info.key_size(), info.value_size() as usize) != (4, size_of::<Row>())
        || !matches!(info.map_type(), Ok(MapType::Array))
    {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut keys = [0u32; BATCH];
    let mut rows = vec![Row { tags: [0; _], until: [0; _], flows: [Flow { node: 0, state: 0 }; _] }; BATCH];
    let end = info.max_entries().min(wanted as u32);
    for first in (0..end).step_by(BATCH) {
        // The kernel starts after the key that it is given, and from the start if that is out of range.
        let previous = first.wrapping_sub(1);
        let mut last = 0u32;
        let count = (end - first).min(BATCH as u32);
        let mut request = zeroed();
        request.batch.map_fd = map.fd().as_fd().as_raw_fd().cast_unsigned();
        request.batch.in_batch = &raw const previous as u64;
        request.batch.out_batch = &raw mut last as u64;
        request.batch.keys = keys.as_mut_ptr() as u64;
        request.batch.values = rows.as_mut_ptr() as u64;
        request.batch.count = count;
        // SAFETY: the buffers hold `BATCH` keys and values of the sizes checked above, and any bytes are a valid `Row`.
        unsafe { call(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut request) }?;
        rows.iter().take(count as usize).for_each(&mut each);
    }
    Ok(())
}

impl Program {
    fn load(name: &'static str, code: &[bpf_insn]) -> Result<Self, Error> {
        const ACTION: &str = "load the eBPF program";
        let (mut request, mut log) = (zeroed(), vec![0u8; 1 << 16]);
        let mut padded_name = [0; 16];
        padded_name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        request.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS as u32;
        request.__bindgen_anon_3.prog_name = padded_name;
        request.__bindgen_anon_3.insn_cnt = code.len() as u32;
        request.__bindgen_anon_3.insns = code.as_ptr() as u64;
        request.__bindgen_anon_3.license = c"Dual BSD/GPL".as_ptr() as u64;
        request.__bindgen_anon_3.log_level = Log::LEVEL;
        request.__bindgen_anon_3.log_size = log.len() as u32;
        request.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
        #[expect(unsafe_code, reason = "calls bpf(2)")]
        // SAFETY: `code` and `log` outlive the call and have the given lengths, the licence is a C string, and the
        // command returns a new descriptor.
        let outcome = unsafe { descriptor(bpf_cmd::BPF_PROG_LOAD, &mut request) };
        let log = Log::new(&log);
        let is_passing = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN));
        if let Some(complaint) = log.complaint().filter(|_| outcome.as_ref().is_err_and(|error| !is_passing(error))) {
            let cause = format!("this kernel's verifier rejects it, which is a bug in MoorLB: {complaint:?}");
            return Err(Error::lasting(ACTION, cause));
        }
        let fd = outcome.context(ACTION)?;
        Ok(Self { name, id: describe(&fd).context(ACTION)?.0, fd, processed: log.processed() })
    }

    /// Runs the program on one frame as if it had arrived on the loopback link. Returns the verdict and the priority.
    #[expect(unsafe_code, reason = "calls bpf(2), whose request is a C union")]
    pub(super) fn run(&self, frame: &mut Vec<u8>) -> io::Result<(i32, u32)> {
        let (input, mut context) = (frame.to_vec(), [0u32; 64]);
        let mut request = zeroed();
        request.test.prog_fd = self.fd.as_raw_fd() as u32;
        request.test.data_in = input.as_ptr() as u64;
        request.test.data_size_in = input.len() as u32;
        request.test.data_out = frame.as_mut_ptr() as u64;
        request.test.data_size_out = frame.len() as u32;
        request.test.ctx_in = context.as_mut_ptr() as u64;
        request.test.ctx_size_in = size_of_val(&context) as u32;
        request.test.ctx_out = context.as_mut_ptr() as u64;
        request.test.ctx_size_out = size_of_val(&context) as u32;
        // SAFETY: `input`, `frame` and `context` outlive the call and have the given lengths.
        unsafe { call(bpf_cmd::BPF_PROG_TEST_RUN, &mut request) }?;
        // SAFETY: the union was zeroed, and holds only integers.
        let result = unsafe { request.test };
        frame.truncate(result.data_size_out as usize);
        Ok((result.retval as i32, context[8]))
    }
}

/// A program's id, and the ids of its maps.
#[expect(unsafe_code, reason = "the reply is a C struct")]
fn describe(program: &OwnedFd) -> io::Result<(u32, Vec<u32>)> {
    let mut maps = [0u32; 64];
    // SAFETY: the struct holds only integers.
    let mut info: aya_obj::generated::bpf_prog_info = unsafe { std::mem::zeroed() };
    info.nr_map_ids = maps.len() as u32;
    info.map_ids = maps.as_mut_ptr() as u64;
    let mut request = zeroed();
    request.info.bpf_fd = program.as_raw_fd() as u32;
    request.info.info_len = size_of_val(&info) as u32;
    request.info.info = &raw mut info as u64;
    // SAFETY: `info` and `maps` outlive the call and have the given lengths.
    unsafe { call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok((info.id, maps.into_iter().take(info.nr_map_ids as usize).collect()))
}

#[expect(unsafe_code, reason = "the request is a C union")]
fn zeroed() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
///
/// As for [`call`], and `command` must be one that returns a new descriptor.
#[expect(unsafe_code, reason = "the kernel returns a bare descriptor")]
unsafe fn descriptor(command: bpf_cmd, request: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the request.
    let fd = unsafe { call(command, request) }?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// # Safety
///
/// Each address in `request` that `command` uses must point to a live buffer of the length that the request gives or
/// the command implies. A buffer that the kernel writes must be writable, and valid with any bytes in it.
#[expect(unsafe_code, reason = "aya does not export its wrapper of bpf(2)")]
unsafe fn call(command: bpf_cmd, request: &mut bpf_attr) -> io::Result<i32> {
    let mut attempts = 0;
    loop {
        // SAFETY: the request has the given size, and the caller vouches for the buffers that it points to.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *request, size_of::<bpf_attr>()) };
        let error = io::Error::last_os_error();
        attempts += 1;
        if result >= 0 {
            return Ok(result as i32);
        }
        // The verifier gives up when a signal is pending.
        if error.kind() != io::ErrorKind::WouldBlock || attempts == 5 {
            return Err(error);
        }
    }
}
