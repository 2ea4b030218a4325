"""What the adapters for Hugging Face's trainer and for Lightning's have in common.

The caller's trainer does all that comes before the first step and after the last, as it always
does. A copy of it goes to each worker, where `after_step` runs its own code between two steps. So
each replica evaluates and decides for itself, and all decide alike. What must happen once, such as
writing a file, is done by whichever replica holds the `Baton`.
"""
