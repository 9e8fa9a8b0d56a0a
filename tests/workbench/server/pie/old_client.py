"""A script for pie-client 0.1.0: FOLDER URL BODY [ARGUMENT...]. Its last line is what the body returns."""

import asyncio
import sys
import textwrap


async def main(folder, url, body, *arguments):
    sys.path.insert(0, folder)
    from blake3 import blake3
    from pie.client import PieClient

    async def launch(program, *arguments):
        await client.upload_program(program)
        return await client.launch_instance(blake3(program).hexdigest(), list(arguments))

    async def heard(instance):
        event, message = await instance.recv()
        return event.name, message

    async def refusal(request):
        try:
            await request
        except Exception as error:
            return str(error)
        raise AssertionError("it was not refused")

    async with PieClient(url) as client:
        scope = dict(locals())
        exec("async def script():\n" + textwrap.indent(textwrap.dedent(body), " "), scope)
        return await scope["script"]()


if __name__ == "__main__":
    print(asyncio.run(main(*sys.argv[1:])))
