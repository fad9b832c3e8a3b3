"""One model from any number of ranks. The same script runs under each of these:

    torchrun --nproc-per-node 2 examples/cluster.py rows
    mpirun -n 2 python examples/cluster.py rows
    sbatch examples/cluster.sbatch rows

`rows` is a folder of Parquet files that all ranks can see, as `examples/write_rows.py rows` makes.
Each rank reads only its share. The fingerprint is the same for any number of ranks, on CPUs or on
GPUs.
"""

import argparse

from gbdist import Dataset, GBDistClassifier
from gbdist.distributed import init_process_group


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on a folder of Parquet files.")
    parser.add_argument("data", help="the folder, with the label in the column y")
    parser.add_argument("--backend", choices=["tcp", "nccl", "mpi"], default="tcp")
    parser.add_argument("--cache-dir", help="a local folder, if the bins are larger than memory")
    parser.add_argument("--checkpoint-dir")
    parser.add_argument("--out", help="where rank 0 saves the model")
    options = parser.parse_args()

    # Each process has one GPU and one communicator, so it need not wait before its launches.
    on_gpus = {"needs_sync": False} if options.backend == "nccl" else {}
    with init_process_group(options.backend, **on_gpus) as comm:
        data = Dataset(options.data, label="y", cache_dir=options.cache_dir)
        model = GBDistClassifier(n_estimators=30, checkpoint_dir=options.checkpoint_dir)
        model.fit(data, comm=comm)
        if comm.rank == 0:
            print(f"{comm.world_size} ranks, fingerprint {model.model_.fingerprint()}")
            if options.out:
                model.save_model(options.out)


if __name__ == "__main__":
    main()
