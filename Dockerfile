# One image for all the services, on a CPU or a GPU: torch's wheels bring their own CUDA libraries.
FROM python:3.11-slim

# The denoiser builds its kernels at start-up, for the CPU or the GPU that it finds.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY constraints.txt .
RUN pip install --no-cache-dir -c constraints.txt torch
COPY . .
# The extras read phones' HEIC photos, and write MP4 files.
RUN pip install --no-cache-dir -c constraints.txt ".[heic,video]"

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 flowtick && install -d -o flowtick /home/flowtick/.cache /home/flowtick/state
USER flowtick
WORKDIR /home/flowtick
EXPOSE 50051 8000
# It starts only with a token:  docker run -e FLOWTICK_TOKEN -p 50051:50051 IMAGE
CMD ["flowtick", "serve", "--host=0.0.0.0"]
