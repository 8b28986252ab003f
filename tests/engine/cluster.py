"""Starts a cluster on loopback, trains on it, and compares with one device."""

import itertools
import json
import multiprocessing
import os
import socket
import sys
import tempfile
from contextlib import nullcontext

import numpy as np
import tensorflow as tf
from support import assert_close
from test_distribute import X, network, sgd, train_step, trained_on, trained_on_one_device

from templates import template


def addresses(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    found = [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]
    for one in sockets:
        one.close()
    return found


def start(target, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def worker(workers, index, expected):
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}})
    assert_close(trained_on(tf.distribute.MultiWorkerMirroredStrategy(), tf.function), expected)


def multi_worker():
    workers, expected = addresses(2), trained_on_one_device()
    processes = [start(worker, workers, index, expected) for index in range(2)]
    for process in processes:
        process.join(200)
    assert [process.exitcode for process in processes] == [0, 0]


def serve(cluster, job, index):
    tf.distribute.Server(tf.train.ClusterSpec(cluster), job, index, protocol="grpc").join()


def parameter_server(shards=None):
    found, expected = addresses(3), trained_on_one_device()
    cluster = {"worker": found[:1], "ps": found[1:]}
    servers = [start(serve, cluster, job, index) for job in cluster for index in range(len(cluster[job]))]
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster), rpc_layer="grpc")
    partitioner = shards and tf.distribute.experimental.partitioners.FixedShardsPartitioner(shards)
    strategy = tf.distribute.experimental.ParameterServerStrategy(resolver, partitioner)
    coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model, optimizer = template(network), sgd()
    step = tf.function(lambda: strategy.run(lambda: train_step(model, optimizer, tf.constant(X))))
    for _ in range(3):
        coordinator.schedule(step)
        coordinator.join()
    assert np.all(["/job:ps" in variable.device for variable in model.variables])
    assert len(model.trainable_variables) == 6 * (shards or 1)
    assert_close(values_of(model), expected)
    with tempfile.TemporaryDirectory() as folder:
        path = tf.train.Checkpoint(m=model).write(f"{folder}/state")
        for scope, how, is_built in itertools.product([strategy.scope, nullcontext], ["read", "load"], [True, False]):
            with scope():
                fresh = template(network)
                build = tf.function(lambda: tf.distribute.get_strategy().run(fresh, [tf.constant(X)]))  # noqa: B023
                if is_built:
                    build.get_concrete_function()
                fresh.load(path) if how == "load" else tf.train.Checkpoint(m=fresh).read(path)
                build.get_concrete_function()
            assert_close(values_of(fresh), expected)
    return servers


def values_of(model):
    return [tf.convert_to_tensor(variable).numpy() for variable in model.named_variables.values()]


if __name__ == "__main__":
    running = {
        "multi_worker": multi_worker,
        "parameter_server": parameter_server,
        "sharded": lambda: parameter_server(2),
    }[sys.argv[1]]() or []
    print("matches one device", flush=True)
    for process in running:
        process.kill()
    # The coordinator would wait for its servers to come back.
    os._exit(0)
