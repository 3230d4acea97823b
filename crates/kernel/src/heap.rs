//! The process's own memory.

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
