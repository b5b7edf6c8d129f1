# A site's image. Build it from the repository's root.
# Up to the new user it equals server/Dockerfile, so that the two share their layers.
FROM python:3.11-slim

# CPU-only torch. For a GPU, name one of PyTorch's CUDA indexes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
COPY constraints.txt /src/
RUN pip install --no-deps --index-url "$TORCH_INDEX" --constraint /src/constraints.txt torch
COPY pyproject.toml README.md LICENSE /src/
COPY fedgen /src/fedgen
RUN pip install --constraint /src/constraints.txt '/src[dicom,parquet]'
RUN groupadd --gid 10001 fedgen && useradd --uid 10001 --gid 10001 --home-dir /tmp fedgen

# A new named volume takes the owner of the folder that it is mounted on.
RUN install -d -o fedgen -g fedgen -m 0700 /kit /state /data

USER 10001:10001
WORKDIR /tmp
CMD ["fedgen", "client", "--help"]
