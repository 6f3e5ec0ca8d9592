# Build from the repository's root:
#   docker build -f deploy/Dockerfile -t umbel .                           for the CPU
#   docker build -f deploy/Dockerfile -t umbel:cuda --target cuda .        for NVIDIA GPUs
# torch's CUDA wheels bring their own libraries, so both start from plain Python. The host supplies the driver.
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/umbel/constraints.txt PYTHONUNBUFFERED=1
# A new named volume takes the owner of the folder that it is mounted on, so each mount point is made here.
RUN useradd --create-home --uid 10001 umbel \
    && install -d -o umbel -g umbel /federation /federation/coordinator /federation/sites \
       /federation/sites/site-0 /federation/sites/site-1 /federation/sites/site-2 /coordinator /site /runs
COPY constraints.txt pyproject.toml README.md /opt/umbel/
COPY umbel /opt/umbel/umbel
WORKDIR /runs
CMD ["umbel", "--help"]

FROM base AS cuda
RUN pip install /opt/umbel
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER umbel

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch torchvision && pip install /opt/umbel
USER umbel
