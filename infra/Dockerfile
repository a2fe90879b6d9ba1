# docker build -f infra/Dockerfile -t deo-ray:0.2.0 .
# PyPI's torch brings its own CUDA libraries, so the host needs only NVIDIA's driver.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler; Ray's launcher needs rsync and ssh, and KubeRay's probes wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libexpat1 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/deo-ray
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY deo_ray deo_ray
COPY jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt . boto3 && useradd --create-home --uid 1000 ray

USER 1000
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["deo-ray", "--help"]
