def check(o, n):
    pass


def watched(o):
    return ()


def widenable(o):
    return ()
