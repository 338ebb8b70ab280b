import threading

from stoker.semaphore import SizeClassSemaphore


def test_work_waits_only_for_work_of_about_its_size():
    semaphore, entered = SizeClassSemaphore(small=10), threading.Event()

    def work():
        with semaphore.slot(900):
            entered.set()

    with semaphore.slot(1000):
        (waiting := threading.Thread(target=work)).start()
        with semaphore.slot(10), semaphore.slot(10), semaphore.slot(11), semaphore.slot(200), semaphore.slot(10**30):
            assert not entered.wait(0.05)
    waiting.join()
    assert entered.is_set()
