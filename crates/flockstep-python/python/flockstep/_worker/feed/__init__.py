"""From the runtime's orders to batches on the device."""
