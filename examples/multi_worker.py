"""Trains one template on two workers, which this script starts on this machine.

On a real cluster, drop `main`: run `train` once on each machine, with TF_CONFIG set by the
scheduler to the machines' addresses and that machine's index. Have each worker read its own
part of the data, and let only the first keep its checkpoints. The template does not change.
"""

import json
import multiprocessing
import os
import socket

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf

from templates import template

WORKERS, BATCH_PER_WORKER = 2, 32


@template
def line(x: tf.Tensor) -> tf.Tensor:
    return tf.Variable(0.0, name="slope") * x + tf.Variable(0.0, name="intercept")


def train() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        optimizer = tf.keras.optimizers.SGD(0.1)

    def replica_step() -> None:
        x = tf.random.normal([BATCH_PER_WORKER])
        with tf.GradientTape() as tape:
            # The first call is here, in a replica, and makes mirrored variables.
            loss = tf.nn.compute_average_loss((line(x) - (3 * x - 1)) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, line.trainable_variables), line.trainable_variables))

    step = tf.function(lambda: strategy.run(replica_step))
    for _ in range(100):
        step()
    values = ", ".join(f"{path} {variable.numpy():.2f}" for path, variable in line.named_variables.items())
    print(f"worker {strategy.cluster_resolver.task_id}: {values}\n", end="")


def local_worker(addresses: list[str], index: int) -> None:
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})
    train()


def main() -> None:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(WORKERS)]
    addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=local_worker, args=(addresses, index)) for index in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
