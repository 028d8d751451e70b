# Programs that only tests run. `./dev test` installs it.
name: ballast-test
channels: [conda-forge, nodefaults]
dependencies:
  - prometheus=2
  - zsh=5
  - fish=4
  - kubernetes-helm
  - seaweedfs=4
  - rclone=1
# For its 4-bit layers. It uses the main environment's PyTorch.
# wheel: --no-deps bitsandbytes==0.51.0
