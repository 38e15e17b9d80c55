package shop;

import org.apache.rocketmq.spring.support.DefaultRocketMQListenerContainer;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.availability.ApplicationAvailability;
import org.springframework.boot.availability.ReadinessState;
import org.springframework.http.HttpStatus;
import org.springframework.http.ResponseEntity;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.PostMapping;
import org.springframework.web.bind.annotation.RestController;

/** All that a service needs for mqrun to drain it. Keep these routes off public interfaces. */
@RestController
class ListenerSwitch {
    private final ObjectProvider<DefaultRocketMQListenerContainer> listeners;
    private final ApplicationAvailability availability;

    ListenerSwitch(ObjectProvider<DefaultRocketMQListenerContainer> listeners, ApplicationAvailability availability) {
        this.listeners = listeners;
        this.availability = availability;
    }

    /** Fails until the listeners have started, since a drain before that would miss them. */
    @GetMapping("/mq/ready")
    ResponseEntity<Void> ready() {
        boolean started = availability.getReadinessState() == ReadinessState.ACCEPTING_TRAFFIC;
        return new ResponseEntity<>(started ? HttpStatus.OK : HttpStatus.SERVICE_UNAVAILABLE);
    }

    /** Returns once the handlers have finished and the offsets are sent. */
    @PostMapping("/mq/drain")
    synchronized void drain() {
        listeners.forEach(DefaultRocketMQListenerContainer::stop);
    }

    @PostMapping("/mq/resume")
    synchronized void resume() throws Exception {
        for (DefaultRocketMQListenerContainer listener : listeners) {
            if (!listener.isRunning()) {
                // A consumer that was shut down cannot start again, and this makes a new one.
                listener.afterPropertiesSet();
                listener.start();
            }
        }
    }
}
