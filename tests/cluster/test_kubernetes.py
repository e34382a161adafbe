"""`recipes/kubernetes.yaml` on a real control plane, which makes its pods but has no node."""

import json
import uuid
from pathlib import Path

import pytest

from tests.backends.runs import wait_for
from tests.cluster.hosts import network, require

RECIPE = Path(__file__).parents[2] / "recipes/kubernetes.yaml"
SERVER = "https://127.0.0.1:6443"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Yield a function that runs kubectl on a cluster to which the recipe has been applied."""
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    folder, token = tmp_path_factory.mktemp("kubernetes"), uuid.uuid4().hex
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    with network(["control"], folder) as hosts:
        host = hosts["control"]

        def kubectl(words):
            return host.run("kubectl", "--kubeconfig=config", "--cache-dir=cache", *words.split())

        def is_ready():
            check = "kubectl --kubeconfig=config get --raw=/readyz || true"
            return host.run("sh", "-c", check) == "ok"

        host.run("openssl", "genrsa", "-out", "accounts.key")
        host.start("etcd", "--data-dir=etcd")
        host.start(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--advertise-address", host.address),
            *("--cert-dir=certificates", "--token-auth-file=tokens"),
            *("--service-account-issuer", SERVER, "--service-account-key-file=accounts.key"),
            "--service-account-signing-key-file=accounts.key",
        )
        wait_for((folder / "certificates/apiserver.crt").exists)
        authority = "--certificate-authority=certificates/apiserver.crt"
        kubectl(
            f"config set-cluster test --server={SERVER} {authority} --tls-server-name=kubernetes"
        )
        kubectl(f"config set-credentials admin --token={token}")
        kubectl("config set-context test --cluster=test --user=admin")
        kubectl("config use-context test")
        wait_for(is_ready, pause=1)
        controllers = "--controllers=job,serviceaccount"
        host.start(
            "kube-controller-manager", "--kubeconfig=config", controllers, "--leader-elect=0"
        )
        wait_for(lambda: kubectl("get serviceaccounts --output=name"), pause=1)
        kubectl(f"apply --validate=strict --warnings-as-errors --filename={RECIPE}")
        wait_for(lambda: len(pods(kubectl)) == 2, pause=1)
        yield kubectl


def pods(kubectl, labels=None):
    """Return the pods by name: all, or those with these labels."""
    selector = ",".join(map("=".join, (labels or {}).items()))
    found = json.loads(kubectl(f"get pods --output=json --selector={selector}"))["items"]
    return {pod["metadata"]["name"]: pod for pod in found}


def spec(kubectl, kind):
    return json.loads(kubectl(f"get {kind} pipetrain --output=json"))["spec"]


def test_the_first_pod_has_the_name_that_torchrun_looks_for(kubectl):
    served = [pod["spec"] for pod in pods(kubectl, spec(kubectl, "service")["selector"]).values()]
    names = sorted(f"{pod['hostname']}.{pod['subdomain']}" for pod in served)
    assert len(names) == 2 and f"--master-addr={names[0]}" in served[0]["containers"][0]["args"]


def test_the_policy_admits_the_jobs_pods_and_no_other(kubectl):
    ours, policy = pods(kubectl).keys(), spec(kubectl, "networkpolicy")
    kubectl("run stranger --image=stranger")
    (rule,) = policy["ingress"]
    (peer,) = rule["from"]
    for selector in (policy["podSelector"], peer["podSelector"]):
        assert pods(kubectl, selector["matchLabels"]).keys() == ours
    kubectl("delete pod stranger")


def test_a_pod_is_replaced_only_once_it_has_ended(kubectl):
    assert spec(kubectl, "job")["podReplacementPolicy"] == "Failed"  # The server's own conclusion.
