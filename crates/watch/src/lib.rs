//! The sampling loop, the link to agents, and the recording.
