"""`python -m flowtick.service.probe HOST:PORT` exits with 0 if that service is healthy: a container's health check."""

import argparse
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from flowtick.service.channels import Peer


def healthy(address: str, tls: str | bool = False) -> bool:
    with Peer.of(address, None, tls).open(grpc) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError:
            return False
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument("--tls", default=False, metavar="FILE", help="use TLS, trusting this PEM file")
    sys.exit(not healthy(**vars(parser.parse_args())))
