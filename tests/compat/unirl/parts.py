"""The recipe's reward, and UniRL's algorithms with a record of how far each update's ratio is from 1."""

import json

import torch
from unirl.algorithms.diffusionnft import DiffusionNFT
from unirl.algorithms.flowgrpo import FlowGRPO
from unirl.reward.base import RewardBackend
from unirl.types.reward import RewardResponse


class Brightness(RewardBackend):
    def __init__(self, kind="image", **settings):
        super().__init__(**settings)
        self.input_kind = kind

    def compute_rewards(self, request):
        made = request.generated[self.input_kind].to_list()
        rewards = [float((one.frames if self.input_kind == "video" else one.pixels).mean()) for one in made]
        return RewardResponse(rewards=rewards, successes=[True] * len(rewards), errors=[None] * len(rewards))

    def is_available(self):
        return True


class Recording:
    """UniRL's own log has four digits, and averages over a batch's updates."""

    def __init__(self, *, record, **settings):
        super().__init__(**settings)
        self.record = record

    def note(self, drift):
        with open(f"{self.record}.{self.rank_info.rank}", "a") as file:
            print(json.dumps(drift), file=file)


class Recorded(Recording, FlowGRPO):
    def compute_loss_and_backward(self, **batch):
        result = super().compute_loss_and_backward(**batch)
        self.note(max(result.metrics["ratio_max"] - 1, 1 - result.metrics["ratio_min"]))
        return result


class RecordedNFT(Recording, DiffusionNFT):
    """It has no ratio of its own, so any noisy steps are replayed: under the old policy, and then the trained one."""

    def compute_loss_and_backward(self, *, conditions, segment, **others):
        result = super().compute_loss_and_backward(conditions=conditions, segment=segment, **others)
        if segment.sde_logp is None:
            self.note(result.metrics["prediction_deviation"])
            return result
        with self.nft_lora_policy.use_shadow():
            old = self._drift(conditions, segment)
        self.note([old, self._drift(conditions, segment)])
        return result

    @torch.no_grad()
    def _drift(self, conditions, segment):
        replayed = self.stage.replay(self.conditions_cls.from_dict(conditions), segment=segment, params=self.params)
        return float((replayed.log_probs - segment.sde_logp).expm1().abs().max())
