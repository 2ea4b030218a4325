"""A device that makes the bridge treat CPU tensors as it does a GPU's."""

from flockstep._worker.device import Device


class Pending:
    """A mark that is reached only when it is waited for."""

    def query(self):
        return False

    def synchronize(self):
        pass

    def elapsed_time(self, _):
        return 0.0


class Lagging(Device):
    is_host, piece = False, 1 << 30

    def mark(self):
        return Pending()

    def upload(self, tensor):
        return tensor.to(self.name, copy=True)
