/* grpc.health.v1, for probes and load balancers. */
#include <string.h>

#include "server/service/handlers.h"

#define HEALTH(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

static Grpc__Health__V1__HealthCheckResponse
health_of(const nb_service *service, const Grpc__Health__V1__HealthCheckRequest *request)
{
    /* This takes the lock that all work goes through, so a deadlocked server fails its probe. */
    bool is_running = !nb_fleet_has_ended(service->fleet);
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    if (*request->service == '\0')
        response.status = HEALTH(SERVING);
    else if (strcmp(request->service, nibble__v1__parameter_server__descriptor.name) == 0)
        response.status = is_running ? HEALTH(SERVING) : HEALTH(NOT_SERVING);
    else
        response.status = HEALTH(SERVICE_UNKNOWN);
    return response;
}

nb_rpc_code nb_handle_check_health(void *context, nb_call *call, const void *message, nb_error *err)
{
    Grpc__Health__V1__HealthCheckResponse response = health_of(context, message);
    if (response.status == HEALTH(SERVICE_UNKNOWN))
        return nb_refuse(err, NB_RPC_NOT_FOUND,
                         "no such service; ask for \"\" or \"nibble.v1.ParameterServer\"");
    return nb_reply(call, &response.base, err);
}

nb_rpc_code nb_handle_watch_health(void *context, nb_call *call, const void *message, nb_error *err)
{
    Grpc__Health__V1__HealthCheckResponse__ServingStatus sent = HEALTH(UNKNOWN);
    do {
        Grpc__Health__V1__HealthCheckResponse response = health_of(context, message);
        if (response.status != sent && !nb_call_send(call, &response.base))
            break;
        sent = response.status;
    } while (nb_await_next_look(call));
    return nb_refuse(err, NB_RPC_CANCELLED, "cancelled");
}
