"""The plug-in for SGLang, which its entry point in `nybl_plugins` registers."""


def register() -> None:
    from nybl.integrations.sglang._hooks import install

    install()
