#include <dlfcn.h>
#include <stdlib.h>

#include "kernels/cuda/operations.cuh"

/* NCCL opens sockets even within one process, and should not offer them to the network. */
void nb::set_nccl_defaults()
{
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_RAS_ENABLE", "0", 0);
}

#if __has_include(<nccl.h>)
#include "kernels/cuda/nccl_library.cuh"

namespace nb
{

#ifdef NB_EMULATED /* whose stand-ins are linked in */

bool load_nccl(nccl_library *nccl, nb_error * /* err */)
{
    *nccl = {ncclCommInitAll,    ncclCommDestroy, ncclCommAbort, ncclCommGetAsyncError,
             ncclGroupStart,     ncclGroupEnd,    ncclBroadcast, ncclReduce,
             ncclGetErrorString, ncclGetLastError};
    return true;
}

#else

namespace
{

template <class Function> bool find(Function *&function, void *library, const char *name)
{
    function = reinterpret_cast<Function *>(dlsym(library, name));
    return function != nullptr;
}

} // namespace

bool load_nccl(nccl_library *nccl, nb_error *err)
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library && find(nccl->comm_init_all, library, "ncclCommInitAll") &&
        find(nccl->comm_destroy, library, "ncclCommDestroy") &&
        find(nccl->comm_abort, library, "ncclCommAbort") &&
        find(nccl->comm_get_async_error, library, "ncclCommGetAsyncError") &&
        find(nccl->group_start, library, "ncclGroupStart") &&
        find(nccl->group_end, library, "ncclGroupEnd") &&
        find(nccl->broadcast, library, "ncclBroadcast") &&
        find(nccl->reduce, library, "ncclReduce") &&
        find(nccl->get_error_string, library, "ncclGetErrorString") &&
        find(nccl->get_last_error, library, "ncclGetLastError"))
        return true;
    return nb_fail(err, "NCCL cannot be loaded (%s); install version 2.13 or later", dlerror());
}

#endif

} // namespace nb
#endif
