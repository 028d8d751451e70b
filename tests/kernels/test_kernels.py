import subprocess


def test_every_set_of_kernels_follows_the_plain_formulas():
    result = subprocess.run(["ballast-kernel-tests", "cpu"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for kernels in ("libtorch", "fused, baseline"):
        assert f"ok {kernels}: SwiGLU." in result.stdout
