seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4  # 2 pipeline stages x 2 replicas
  strategy:
    class_path: lightning_pp.PipelineShardingStrategy
    init_args:
      pipeline_parallel_size: 2
      num_microbatches: 4
      schedule: 1f1b
  max_epochs: 7
  limit_train_batches: 40
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  enable_model_summary: false
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs
      name: gpt
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val_loss
model:
  layers: 4
  width: 128
  heads: 4
  context: 64
data:
  batch_size: 32
