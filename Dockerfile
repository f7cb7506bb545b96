# The tag must match the vllm pin in pyproject.toml.
FROM vllm/vllm-openai:v0.36.0

# Mounted, not copied, so that the source leaves no layer behind.
RUN --mount=type=bind,target=/src uv pip install --system --no-cache /src

# vLLM's image has this account, but runs as root. Kubernetes can only verify a numeric id.
USER 2000:0
ENV HOME=/home/vllm VLLM_NO_USAGE_STATS=1
WORKDIR /home/vllm

EXPOSE 8000
# The first start downloads the model and the checker, and compiles the model.
HEALTHCHECK --start-period=60m --interval=15s --timeout=5s \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/health"]

ENTRYPOINT ["vllm", "serve"]
CMD ["ibm-granite/granite-3.1-1b-a400m-instruct", "--decoding", "eaacd"]
