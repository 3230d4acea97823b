//! What a translation has to leave out.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Something that does not carry over.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Note {
    /// Kind and name.
    pub object: String,
    /// Whole sentences.
    pub message: String,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.message)
    }
}
