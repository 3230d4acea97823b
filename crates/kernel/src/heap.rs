//! The process's own memory.

/// Has all threads allocate from one heap; call it before there are any. With a heap each, the room that one thread
/// needed for a moment is of no use to the others, and a large cluster's agent is a sixth larger.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "no crate that we use wraps mallopt")]
    // SAFETY: it sets one number, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives the kernel back the pages that the allocator keeps for later. glibc never does that by itself for a hole in
/// the middle of its heap.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "no crate that we use wraps malloc_trim")]
    // SAFETY: it takes the allocator's own locks, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
