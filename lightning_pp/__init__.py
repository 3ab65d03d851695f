"""Pipeline parallelism and a sharded optimizer for an unchanged LightningModule."""
