"""The plug-in for vLLM, which its entry point in `nybl_plugins` registers."""


def register() -> None:
    from nybl.integrations.vllm._hooks import install

    install()
