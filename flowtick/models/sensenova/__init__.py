"""SenseNova-U1 and U1.5. A trainer loads `SenseNovaModel`, since diffusers has no class for it."""

from flowtick.models.sensenova.model import SenseNovaModel

__all__ = ["SenseNovaModel"]
