"""The exchange from device to device. `message/group.rs` in `flockstep-core` describes it."""
