"""Real local Ray clusters, on loopback."""

import os
import subprocess
import sys
import time
from collections import deque

import psutil
from PIL import Image

from omni_pipelines import load_jobs, read_metadata, render_batch
from omni_pipelines.apps.batch.cluster import LOCAL_ENVIRONMENT, _Pool
from omni_pipelines.apps.batch.tasks import Task
from omni_pipelines.media.files import file_digest
from tests.helpers.batches import assert_same_images, files_in, manifest, rows_of
from tests.helpers.processes import omni, running, status_of

USUAL_PRIORITY = {"RAY_worker_niceness": "0"}  # Ray's own is so low that its workers starve beside other tests.
PARITY_JUDGE = """
def parity(samples, prompts):
    "It passes every video, and about half of the images."
    return [isinstance(sample, list) or sample.getpixel((9, 9))[0] // 16 % 2 for sample in samples]
"""


def test_a_worker_is_killed_and_the_curated_batch_is_still_whole(folder_of, tmp_path):
    Image.new("RGB", (32, 32), "red").save(tmp_path / "first.png")
    rows = "".join(f",cube {n},32,32,20\n" for n in range(30))
    (tmp_path / "jobs.csv").write_text(f"name,prompt,width,height,steps,image,frames\n{rows}clip,a,32,32,2,first.png,5")
    out, model = tmp_path / "ray", str(folder_of("nano"))
    command = ["batch", tmp_path / "jobs.csv", "-m", model, "-o", out, "--workers", "2", "--batch-size", "2"]
    (tmp_path / "parity.py").write_text(PARITY_JUDGE)
    judge = f"{tmp_path / 'parity.py'}:parity"
    command += ["--judge", judge, "--min-score", "1", "--attempts", "2"]
    with omni(*command, environment=USUAL_PRIORITY) as process:
        busy, driver = [], psutil.Process(process.pid)
        while not busy and process.is_alive():
            time.sleep(0.05)
            if any(out.glob("*.png")):
                busy = [child for child in driver.children(True) if "_Worker.render" in _title(child)]
        processes = [driver, *driver.children(True)]
        listening = {c.laddr.ip for p in processes for c in _connections(p) if c.status == "LISTEN"}
        busy[0].kill()
        assert len(list(out.glob("*.png"))) < 30
        assert status_of(process) == 0, process.said()
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    endings = {(entry["status"], entry.get("attempt", 1)) for entry in manifest(out).values()}
    assert endings == {("done", 1), ("done", 2), ("rejected", 2)}
    record = read_metadata(out / "clip.mp4")
    assert record["settings"]["image"] == "first.png"
    assert record["input_digests"] == {"image": file_digest(tmp_path / "first.png")}
    render_batch(tmp_path / "jobs.csv", tmp_path / "here", model, batch_size=2, judge=judge, min_score=1, attempts=2)
    assert files_in(out) == files_in(tmp_path / "here")
    assert rows_of(out / "metadata.jsonl") == rows_of(tmp_path / "here/metadata.jsonl")
    assert_same_images(out, tmp_path / "here")


def test_a_group_that_keeps_killing_workers_is_halved_down_to_the_job_at_fault():
    jobs = load_jobs([{"prompt": "a", "name": name} for name in "abcd"])
    pool, tried, failed = _Pool(None, None, (), deque([Task(jobs)])), [], []
    while pool.waiting:
        task = pool.waiting.popleft()
        tried.append("".join(job.name[0] for job in task.jobs))
        if "b" in tried[-1]:
            failed += pool._retry(task, "Killed.")
    assert tried == ["abcd", "abcd", "ab", "a", "b", "b", "cd"]
    assert [(outcome.job.name, outcome.error) for outcome in failed] == [("b.png", "Its worker died 3 times. Killed.")]


def _title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def _connections(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []


def test_joining_a_cluster_whose_workers_cannot_see_the_inputs(folder_of, tmp_path):
    """The job's file is removed as soon as the driver has read it for sending."""
    script = """
import sys
from pathlib import Path
from ray.cluster_utils import Cluster
from omni_pipelines import render_batch
from omni_pipelines.apps.batch import cluster

first, out, model = sys.argv[1:]
class Vanishing(type(Path())):
    def read_bytes(self):
        data = super().read_bytes()
        self.unlink()
        return data
cluster.Path = Vanishing
head = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
job = {"prompt": "a", "image": first, "frames": 5, "width": 32, "height": 32, "steps": 2}
try:
    print(render_batch(job, out, model, ray_address=head.address))
finally:
    head.shutdown()
"""
    Image.new("RGB", (32, 32), "red").save(tmp_path / "first.png")
    (tmp_path / "driver.py").write_text(script)
    arguments = (tmp_path / "first.png", tmp_path / "out", folder_of("nano"))
    with running(str(tmp_path / "driver.py"), *arguments, environment=LOCAL_ENVIRONMENT | USUAL_PRIORITY) as process:
        assert status_of(process) == 0, process.said()
        assert "1 rendered" in process.said()
    assert not (tmp_path / "first.png").exists()


def test_rays_cloud_detection_opens_no_socket():
    script = """
import sys
from ray._common.usage.usage_lib import get_cloud_from_metadata_requests

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("tried")
        raise SystemExit
sys.addaudithook(refuse)
get_cloud_from_metadata_requests()
print("finished")
"""
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | LOCAL_ENVIRONMENT, text=True)
    assert said.split() == ["finished"]
