"""A CPU platform for verl, which has none. Without CUDA IPC, verl sends weights through shared memory."""

from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Device:
    """Nothing to wait for, to free or to measure."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: (0, 0) if name == "mem_get_info" else 0


class Platform(PlatformCUDA):
    device_name, device_module = "cpu", Device()

    def current_device(self):
        return 0

    def get_device_uuid(self, device_id):
        return "cpu"

    def is_ipc_supported(self):
        return False

    def set_allocator_settings(self, settings):
        pass


set_platform(Platform())
