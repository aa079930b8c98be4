# FlowGRPO on a tiny SD3.5. Each batch has two updates, of one micro-batch on each rank.
model: ???
folder: ???
num_devices: 1
devices_per_node: ${num_devices}
batch_size: 2
num_rollouts: 3
logging: {report_to_wandb: false}

bundle:
  _target_: unirl.models.sd3.bundle.SD3Bundle.from_config
  config:
    _target_: unirl.models.sd3.config.SD3PipelineConfig
    pretrained_model_ckpt_path: ${model}
    model_precision: bf16
pipeline:
  _target_: unirl.models.sd3.pipeline.SD3Pipeline
  strategy: {_target_: unirl.sde.kernels.FlowSDEStrategy}
backend:
  _target_: flowtick.compat.unirl.Backend
  block_class_names: [JointTransformerBlock]
  fsdp_cfg: {_target_: unirl.train.configs.FSDPConfig, param_dtype: bf16, master_dtype: fp32}
  optimizer_cfg:
    _target_: unirl.train.backend.base.OptimizerConfig
    learning_rate: 0.01
    adam_beta1: 0.9
    adam_beta2: 0.999
    adam_epsilon: 1.0e-8
    weight_decay: 0.0
  scheduler_cfg: {_target_: unirl.train.backend.base.LrSchedulerConfig, type: constant, warmup_steps: 0, total_steps: 100}
  lora_cfg: {_target_: unirl.train.configs.LoraConfig, rank: 4, alpha: 8, target_modules: [to_q, to_v, to_out.0]}
rollout:
  _target_: flowtick.compat.unirl.RolloutEngine
  model_config: ${bundle.config}
  strategy: ${pipeline.strategy}
  flags: {threads: 1}
sync:
  _target_: unirl.distributed.weight_sync.lora.LocalLoraWeightSync

reward:
  _target_: unirl.reward.service.RewardService
  backend: {_target_: parts.Brightness}
algorithm:
  _target_: parts.Recorded
  record: ${folder}/drift
  params: ${sampling}
  conditions_cls: {_target_: hydra.utils.get_class, path: unirl.models.sd3.conditions.SD3Conditions}
stack: {_target_: unirl.train.stack.TrainStack, micro_batch_size: 4, max_grad_norm: 1.0, num_updates_per_batch: 2}
data_source:
  _target_: unirl.data.data_source.MultimodalRLDataSource
  args:
    run: {data_path: "${folder}/prompts.jsonl", eval_data_path: "${folder}/prompts.jsonl", seed: 0}
    algorithm: {prompts_per_rollout: "${batch_size}"}
sampling:
  _target_: unirl.types.sampling.DiffusionSamplingParams
  height: 96
  width: 64
  num_inference_steps: 6
  guidance_scale: 4.5
  eta: 0.7
  samples_per_prompt: 4
  scheduler: {_target_: unirl.sde.index_schedule.AllSDEScheduler, num_timesteps: 6, num_sde_steps: 2, timestep_fraction: [0, 0.7]}
