#!/usr/bin/env bash
# Installs the outside programs that some tests use, where it can. A test whose program is missing skips.
set -u
cd "$(dirname "$0")/.."
tools=$PWD/build/tools
PATH=$tools/bin:$PATH
mkdir -p "$tools/bin"

packages=()
[ -d /usr/include/simde ] || packages+=(libsimde-dev)
[ -n "$(compgen -G '/usr/share/vulkan/icd.d/lvp_icd*')" ] || packages+=(mesa-vulkan-drivers)
command -v chromium >/dev/null || packages+=(chromium)
command -v clang >/dev/null || packages+=(clang)
command -v ip >/dev/null || packages+=(iproute2)
command -v numactl >/dev/null || packages+=(numactl)
command -v qemu-aarch64 >/dev/null || packages+=(qemu-user)
command -v aarch64-linux-gnu-gcc >/dev/null || packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    if [ ${#packages[@]} -gt 0 ] || ! command -v prometheus >/dev/null; then apt-get update -qq; fi
    if [ ${#packages[@]} -gt 0 ]; then
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
    fi
elif [ ${#packages[@]} -gt 0 ]; then
    echo "Some tests will skip. To run them, install: ${packages[*]}"
fi

# Installing the prometheus package would start a server, so take just its programs out of it.
if ! command -v prometheus >/dev/null && command -v apt-get >/dev/null; then
    (cd "$tools" && apt-get download -qq prometheus && dpkg -x prometheus_*.deb prometheus &&
        cp prometheus/usr/bin/{promtool,prometheus} bin/ && rm -r prometheus prometheus_*.deb)
fi

if ! { command -v grpcurl && command -v helm; } >/dev/null && command -v micromamba >/dev/null; then
    micromamba create -qy -p "$tools/conda" -c conda-forge grpcurl kubernetes-helm >/dev/null &&
        ln -sf ../conda/bin/{grpcurl,helm} "$tools/bin/"
fi
exit 0
