"""FlowGRPO on the demo model, in verl-omni's settings of `actor_rollout_ref`."""

from flowtick.checkpoint import DEMO

SYSTEM = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SETTINGS = f"""
    model.path={DEMO} model.algorithm=flow_grpo model.attn_backend=native model.lora_rank=4
    rollout.name=flowtick rollout.tensor_model_parallel_size=1 rollout.dtype=float32 rollout.calculate_log_probs=true
    rollout.pipeline.height=64 rollout.pipeline.width=64 rollout.pipeline.true_cfg_scale=4.0
    rollout.pipeline.max_sequence_length=32 rollout.algo.sde_window_size=2 rollout.algo.sde_window_range=[0,5]
    rollout.val_kwargs.algo.noise_level=0.0 rollout.checkpoint_engine.update_weights_bucket_megabytes=1
"""


def brightness(solution_image, **_):
    """A reward that takes clips, as verl-omni's JPEG reward does not."""
    return float(solution_image.float().mean())
