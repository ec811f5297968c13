"""A Ray cluster of two one-core nodes on loopback, which lasts until its standard input closes."""

import json
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    size = {"num_cpus": 1, "object_store_memory": 10**8}
    head = size | {"include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    raylet = cluster.add_node(**size).all_processes["raylet"][0].process
    print(json.dumps({"address": cluster.address, "second": raylet.pid}), flush=True)
    sys.stdin.read()
    cluster.shutdown()
