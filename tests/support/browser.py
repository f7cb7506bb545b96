"""A page as headless Chromium has it once it has loaded."""

import os
import subprocess

import lxml.html

from tests.deploy.tools import tool


def dump_dom(path, fragment=""):
    command = [tool("chromium"), "--headless", "--disable-gpu", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []  # it refuses root otherwise
    command += [f"--user-data-dir={path.parent}/profile", "--dump-dom", path.as_uri() + fragment]
    done = subprocess.run(command, capture_output=True, check=True, timeout=120)
    return lxml.html.fromstring(done.stdout.decode())
