//! For tests that change a network stack.

use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Runs `test` in an empty network namespace of its own.
#[expect(unsafe_code, reason = "unsharing is unsafe only for the descriptor table")]
pub(crate) fn in_namespace(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::spawn(|| {
        // SAFETY: only the network namespace is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
        test();
    });
    thread.join().unwrap();
}
