# Build from the repository's root:
#   docker build -f deploy/Dockerfile -t umbel .                           for the CPU
#   docker build -f deploy/Dockerfile -t umbel:cuda --target cuda .        for NVIDIA GPUs
# --build-arg EXTRAS=tabular,dicom adds extras.
# --build-arg TORCH_SOURCE="--no-index --find-links /wheels" --build-context wheels=FOLDER takes torch from a folder.
# --build-arg PIP_CERT=FILE is for a package mirror whose certificate pip doesn't know.
# torch's CUDA wheels bring their own libraries, so both start from plain Python. The host supplies the driver.
ARG BASE=python:3.11-slim-bookworm

FROM scratch AS wheels
COPY constraints.txt /

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/umbel/constraints.txt PYTHONUNBUFFERED=1
# A new named volume takes the owner of the folder that it is mounted on, so each mount point is made here.
RUN useradd --create-home --uid 10001 umbel \
    && install -d -o umbel -g umbel /federation /federation/coordinator /federation/sites \
       /federation/sites/site-0 /federation/sites/site-1 /federation/sites/site-2 /coordinator /site /runs
COPY constraints.txt /opt/umbel/
WORKDIR /runs
CMD ["umbel", "--help"]

# In both images torch comes before the source, so that an edit doesn't fetch it again.
FROM base AS cuda
ARG PIP_CERT
ARG TORCH_SOURCE=""
RUN --mount=type=bind,from=wheels,target=/wheels pip install --find-links /wheels $TORCH_SOURCE torch torchvision
COPY pyproject.toml README.md /opt/umbel/
COPY umbel /opt/umbel/umbel
ARG EXTRAS=""
RUN pip install "/opt/umbel${EXTRAS:+[$EXTRAS]}"
# torch would give some operations to Triton, which needs a C compiler. The image has none, so that is turned off.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TORCH_DISABLE_NATIVE_JIT=1
USER umbel

FROM base AS cpu
ARG PIP_CERT
ARG TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
# That index may lack the pinned versions of what torch depends on, so those come with Umbel.
RUN --mount=type=bind,from=wheels,target=/wheels pip install --no-deps $TORCH_SOURCE torch torchvision
COPY pyproject.toml README.md /opt/umbel/
COPY umbel /opt/umbel/umbel
ARG EXTRAS=""
RUN --mount=type=bind,from=wheels,target=/wheels pip install --find-links /wheels "/opt/umbel${EXTRAS:+[$EXTRAS]}"
USER umbel
