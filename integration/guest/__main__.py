"""Boots a qemu guest with cgroup v2, and runs checks.py against its kernel's OOM killer.

The guest sees this machine's files read-only, and has no network device.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parents[2]
MARK = "tune_headroom_guest"
_DRIVERS = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p")
_PYTEST = (
    "-m pytest integration/guest/checks.py -vs --color=no --tb=short --durations=0 "
    "-p no:cacheprovider -W ignore::pytest.PytestConfigWarning"
)
_LONGEST_S = 3600
_PATIENCE = {
    # The guest is emulated, so that it runs anywhere, and about ten times slower for it.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_health_check_timeout_ms": "600000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}

_INIT = """#!/busybox sh
/busybox mkdir -p /bin /host /proc && /busybox --install -s /bin
mount -t proc proc /proc
for driver in {drivers}; do modprobe $driver; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 none /host/sys/fs/cgroup
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm && mount -t tmpfs shm /host/dev/shm
mount -t tmpfs run /host/run
ip link set lo up && hostname localhost
mkswap /host/dev/vda && swapon /host/dev/vda
exec switch_root /host /bin/sh -c {command}
"""


def _initramfs(kernel: Path, release: str, folder: Path, command: str) -> Path:
    tree = folder / "initramfs"
    modules = Path("lib/modules", release)
    for part in ("drivers/virtio", "drivers/block", "net/9p", "fs/9p", "fs/netfs", "fs/fscache"):
        if (source := kernel / modules / "kernel" / part).exists():
            shutil.copytree(source, tree / modules / "kernel" / part)
    shutil.copy(shutil.which("busybox"), tree / "busybox")
    subprocess.run(["busybox", "depmod", "-b", tree, release], check=True)
    init = _INIT.format(drivers=" ".join(_DRIVERS), command=shlex.quote(command))
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    with (folder / "initramfs.cpio").open("wb") as archive:
        pack = ["busybox", "cpio", "-o", "-H", "newc"]
        subprocess.run(pack, input=names.encode(), stdout=archive, cwd=tree, check=True)
    return folder / "initramfs.cpio"


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option(
    "--kernel",
    default="/",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where a Debian kernel package is installed or unpacked.",
)
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def main(kernel: Path, pytest_arguments: tuple[str, ...]) -> None:
    if missing := [tool for tool in ("qemu-system-x86_64", "busybox") if not shutil.which(tool)]:
        raise click.ClickException(f"{missing[0]} is missing: see docs/reliability.md.")
    image = max(kernel.glob("boot/vmlinuz-*"), default=None)
    if image is None:
        raise click.BadParameter(f"{kernel} has no boot/vmlinuz-*", param_hint="--kernel")
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    variables |= {"HOME": "/run", "TMPDIR": "/run", "RAY_TMPDIR": "/run", **_PATIENCE}
    checks = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
    checks += [*_PYTEST.split(), *pytest_arguments]
    command = (
        "tail -F /run/ray/session_latest/logs/raylet.err 2>/dev/null & "
        f"cd {shlex.quote(str(ROOT))} && {shlex.join(checks)}; echo {MARK} status $?; "
        "echo o > /proc/sysrq-trigger; wait"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "swap").open("wb") as swap:
            swap.truncate(2**30)
        initramfs = _initramfs(kernel, image.name.removeprefix("vmlinuz-"), folder, command)
        qemu = [
            *("timeout", str(_LONGEST_S), "qemu-system-x86_64", "-m", "6G", "-smp", "2"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-nic", "none"),
            *("-nographic", "-no-reboot", "-kernel", image, "-initrd", initramfs),
            *("-append", f"console=ttyS0 loglevel=1 panic=-1 mitigations=off {MARK}"),
            *("-drive", f"file={folder / 'swap'},format=raw,if=virtio"),
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ]
        passed = False
        with subprocess.Popen(qemu, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
            for line in guest.stdout:
                # The firmware's first lines would clear the terminal.
                click.echo(line.replace(b"\x1b", b""), nl=False)
                passed |= line.strip().endswith(f"{MARK} status 0".encode())
    sys.exit(not passed)


if __name__ == "__main__":
    main()
